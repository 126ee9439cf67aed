//! SparseLoCo (Sarfi, Thérien, Lidin and Belilovsky, arXiv 2508.15706), for the rounds of local
//! steps. Each rank sends the largest elements of each chunk of a fading residual, in 2 bits.

use gradhook_sdk::*;

fn compress(gradient: &Gradient, options: &Options) {
    let (side, area) = (options.chunk, options.chunk * options.chunk);
    let (shape @ [n, m], [height, width]) = match gradient.shape() {
        [] | [_] => ([1, gradient.numel()], [1, area]),
        _ => (gradient.matrix_shape(), [side, side]),
    };
    let chunk = [height.min(n), width.min(m)];
    let [input, output, error] =
        [gradient.input, gradient.output, gradient.residual()].map(|all| all.reshape(&shape));

    error.assign(options.error_decay * error + input);
    let chunks = error.to_blocks(chunk);
    let (values, indices) = chunks.top_k(options.topk.min(chunk[0] * chunk[1]));
    let sent = values.quantize(Format::Int2);
    chunks.scatter(indices, values - sent.values());
    error.assign_blocks(chunks, chunk);

    let shares = (sent.all_gather().values() / world_size()).eval().join_rows();
    chunks.assign(0);
    chunks.scatter_add(indices.all_gather_indices(chunk[0] * chunk[1]), shares);
    output.assign_blocks(chunks, chunk);
}

hook! {
    SparseLoCo,
    struct Options {
        /// How many elements of each chunk to send.
        topk: usize = 64 => 1..,
        /// The side of a matrix's chunks, up to 256. A vector's have as many elements.
        chunk: usize = 64 => 1..=256,
        /// The share of what was not sent that lasts to the next round.
        error_decay: f64 = 0.95 => 0..=1,
    }
}

struct SparseLoCo(Options);

impl Hook for SparseLoCo {
    type Options = Options;

    fn new(options: Options) -> Result<Self, OptionError> {
        Ok(Self(options))
    }

    fn claims(&self) -> Claims {
        Claims::default()
            .applies_momentum(self.0.error_decay > 0.0)
            .conserves(self.0.error_decay == 1.0)
            .repeats(true)
    }

    fn reduce(&mut self, bucket: &Bucket) {
        for gradient in bucket.iter().filter(|gradient| gradient.numel() > 0) {
            compress(gradient, &self.0);
        }
    }
}
