//! Averages gradients, with a flaw that only `gradhook check` can find.

use gradhook_sdk::*;

hook! {
    Flawed,
    struct Options {
        /// What is wrong; `reduce` lists the choices.
        flaw: String = "none".into(),
    }
}

struct Flawed {
    flaw: String,
    steps_seen: u32,
}

impl Hook for Flawed {
    type Options = Options;

    fn new(options: Options) -> Result<Self, OptionError> {
        Ok(Self { flaw: options.flaw, steps_seen: 0 })
    }

    fn claims(&self) -> Claims {
        let repeats = self.flaw == "none" || self.flaw.contains("promise");
        Claims::default()
            .conserves(
                ["none", "leaks", "short_indices", "leaks_in_experts"].contains(&&*self.flaw),
            )
            .repeats(repeats)
            .rescales(self.flaw == "sums_on_purpose")
            .applies_momentum(self.flaw == "sums_momentum")
    }

    fn begin_step(&mut self) {
        self.steps_seen += 1;
        if self.flaw == "keeps_promise" && step() == 205 {
            calls_change();
        }
    }

    fn reduce(&mut self, bucket: &Bucket) {
        for gradient in bucket {
            let (input, output) = (gradient.input, gradient.output);
            let average = |local: Expr| {
                output.assign(local / world_size());
                output.all_reduce();
            };
            let random_share = |share: f64| {
                let draws = Tensor::zeros(DType::F32, gradient.shape());
                draws.fill_uniform(Key::new(gradient.name()).per_rank(), 0.0, 1.0);
                draws.lt(share)
            };
            // Sends a random half, and returns the other.
            let send_half = |due: Expr| {
                let sent = (due.clone() * random_share(0.5)).eval();
                average(sent.into());
                due - sent
            };
            let largest = || if gradient.numel() == 0 { 0.0.into() } else { input.abs().max() };
            match &*self.flaw {
                "none" => average(input.into()),
                "sends_nothing" => output.assign(0.0),
                "local_gradient" => output.assign(input),
                "first_rank_only" => {
                    output.assign(input);
                    output.broadcast_from(0);
                }
                "divides_by_zero" => {
                    let size = input.abs().sum().eval();
                    average(input / size * size);
                }
                "leaks" => average(input * 0.9999),
                "sums" | "sums_on_purpose" => average(input * world_size()),
                "sums_vectors" if gradient.shape() == [37] => {
                    average(input * world_size() * random_share(0.8))
                }
                "sums_vectors" => average(input * random_share(0.5)),
                "sums_momentum" => {
                    let momentum = gradient.state().per_rank("u", DType::F32, gradient.shape());
                    momentum.tensor.assign(0.5 * momentum.tensor + input);
                    average(momentum.tensor * world_size());
                }
                "divides_twice" => average(input / world_size()),
                "too_small" => average(input * 0.8),
                "too_large" => average(input * 1.2),
                "doubles_a_part" => average(input * 2.0 * input.abs().ge(0.5)),
                "is_unbiased" => average(input * random_share(0.1) * 10.0),
                "overwrites_residual" => gradient.residual().assign(send_half(input.into())),
                "zeroes_residual" | "wipes_residual_once" | "decays_residual" => {
                    let residual = gradient.residual();
                    let kept = match &*self.flaw {
                        "decays_residual" => 0.5,
                        _ => f64::from(step() != 5),
                    };
                    residual.assign(send_half(input + residual * kept));
                    if self.flaw == "zeroes_residual" {
                        residual.assign(0.0);
                    }
                }
                "counts_in_guest_memory" => average(input * (1.0 + f64::from(self.steps_seen % 2))),
                "breaks_promise_on_rank_2" => {
                    average(input * if rank() == 2 && step() >= 2 { 0.5 } else { 1.0 })
                }
                "breaks_promise" | "keeps_promise" if step() >= 205 => average(input * 0.5),
                "breaks_promise" | "keeps_promise" => average(input.into()),
                "promises_by_value" => average(input * trainer_value("gain").unwrap_or(1.0)),
                "ascends" => average(input * -1e-3),
                "short_indices" | "short_indices_unclaimed" if gradient.numel() > 0 => {
                    let (values, places) = input.flatten().top_k(gradient.numel());
                    let places = places.pack(16).unpack(16, gradient.numel(), DType::I32);
                    output.flatten().scatter_add(places, values / world_size());
                    output.all_reduce();
                }
                "overflows_when_large" => {
                    let count = (input * 0.0 + 0.5).sum().cast(DType::F16);
                    average(input + count * 0.0);
                }
                "disagrees_when_large" if gradient.numel() > 1 << 20 => output.assign(input),
                "numbers_tensors_in_a_byte" if bucket.len() > 256 => fail("too many"),
                "leaks_in_experts" if gradient.shape().len() == 3 => average(input * 0.5),
                "sums_in_a_byte" => {
                    let size = largest().maximum(f32::MIN_POSITIVE).eval();
                    size.all_reduce_max();
                    let codes = (input / size * 31.0).round().cast(DType::I8);
                    codes.all_reduce();
                    output.assign(codes * size / 31.0 / world_size());
                }
                "needs_few_ranks" if world_size() > 32 => fail("a rank has one bit of 32"),
                "drops_small" => average(input * input.abs().ge(largest() * 0.1)),
                "adds_noise" => average(input + (random_share(0.5) - 0.5) * largest() * 0.1),
                "short_indices"
                | "short_indices_unclaimed"
                | "disagrees_when_large"
                | "numbers_tensors_in_a_byte"
                | "leaks_in_experts"
                | "needs_few_ranks" => average(input.into()),
                "needs_even_ranks" if world_size() == 3 => fail("ranks must pair up"),
                "needs_f32" if gradient.dtype() == DType::BF16 => fail("bf16 is new to me"),
                "needs_even_ranks" | "needs_f32" => average(input.into()),
                _ => fail("there is no such flaw"),
            }
        }
    }
}
