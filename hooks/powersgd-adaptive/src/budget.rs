//! Shares out bytes among layers, so that their total squared error is small.

/// What is known of one layer.
pub struct Demand {
    pub bytes_per_rank: f64,
    /// The rank that it was measured at.
    pub rank: usize,
    /// The norm of what it had not sent.
    pub error: f64,
    /// The norm of each column of Q, up to its highest rank. The first `rank` were sent.
    pub columns: Vec<f64>,
}

impl Demand {
    /// The squared error that rank `r` saves over rank `r - 1`.
    ///
    /// Error feedback piles up error until a step sends as much as arrives, so the squared error
    /// is taken to fall as 1 / r. A column in use also saves what it is seen to carry, which
    /// keeps the rank of a layer that it has left with no error.
    fn gain(&self, r: usize) -> f64 {
        let carried = if r <= self.rank { self.columns[r - 1] } else { 0.0 };
        carried.powi(2) + self.error.powi(2) * self.rank as f64 / (r as f64 * (r - 1) as f64)
    }
}

/// Gives each layer rank 1, and then one rank at a time where it saves the most per byte.
/// Returns the ranks, and the bytes that they take.
pub fn share_out(budget: f64, demands: &[Demand]) -> (Vec<usize>, f64) {
    let mut bids = Vec::new();
    for (layer, demand) in demands.iter().enumerate() {
        let bid = |r| (demand.gain(r) / demand.bytes_per_rank, layer);
        bids.extend((2..=demand.columns.len()).map(bid).filter(|&(worth, _)| worth > 0.0));
    }
    bids.sort_by(|a, b| b.0.total_cmp(&a.0));

    let mut ranks = vec![1; demands.len()];
    let mut spent: f64 = demands.iter().map(|demand| demand.bytes_per_rank).sum();
    for (_, layer) in bids {
        if spent + demands[layer].bytes_per_rank <= budget {
            spent += demands[layer].bytes_per_rank;
            ranks[layer] += 1;
        }
    }
    (ranks, spent)
}
