//! Times the local transport's all-reduce at 2 to 64 ranks.
//!
//!     cargo bench --bench ranks

use std::time::{Duration, Instant};

use gradhook::{DType, LocalTransport, Operator, Transport};

/// An agreement's size, a compressed bucket's, and a small dense bucket's.
const SIZES: [usize; 3] = [64, 256 << 10, 8 << 20];
const ROUNDS: usize = 21;

fn main() -> anyhow::Result<()> {
    println!("| ranks | 64 B, µs | 256 KiB, µs | 8 MiB, µs | 8 MiB, µs per rank |");
    println!("| --- | --- | --- | --- | --- |");
    for ranks in [2, 4, 8, 16, 32, 64] {
        let [small, medium, large] = SIZES.map(|bytes| median_microseconds(ranks, bytes));
        let (small, medium, large) = (small?, medium?, large?);
        println!(
            "| {ranks} | {small:.0} | {medium:.0} | {large:.0} | {:.0} |",
            large / ranks as f64
        );
    }
    Ok(())
}

/// From the end of one all-reduce to the end of the next, on rank 0.
fn median_microseconds(ranks: usize, bytes: usize) -> anyhow::Result<f64> {
    let time = |mut transport: LocalTransport| {
        let mut data = vec![0f32; bytes / size_of::<f32>()];
        let round = |_| {
            let started = Instant::now();
            transport.all_reduce(bytemuck::cast_slice_mut(&mut data), DType::F32, Operator::Sum)?;
            Ok(1e6 * started.elapsed().as_secs_f64())
        };
        (0..ROUNDS).map(round).collect::<gradhook::Result<Vec<f64>>>()
    };
    let mut group = LocalTransport::group(ranks, Duration::from_secs(60))?;
    let first = group.remove(0);
    let mut times = std::thread::scope(|scope| {
        for transport in group {
            scope.spawn(move || time(transport));
        }
        time(first)
    })?;
    times.sort_by(f64::total_cmp);
    Ok(times[ROUNDS / 2])
}
