//! What each hook gives a row whose gradient is always zero, such as an embedding's padding.

use super::*;

const ROWS: usize = 200;

/// The root mean square of that row's outputs, as a share of that of the `busy` rows after it.
/// The rest have no gradient either.
fn movement(config: &Config, [width, busy]: [usize; 2]) -> f64 {
    let mut group = Group::new(config, &model(&[&[ROWS, width]]), 2);
    let mut squares = [0.0; 2];
    for step in 0..10 {
        let mut inputs = group.gradients(step);
        let end = (1 + busy) * width;
        for input in &mut inputs {
            input[..width].fill(0.0);
            input[end..].fill(0.0);
        }
        for (at, value) in wide(&group.step(&inputs)[..end]).into_iter().enumerate() {
            squares[usize::from(at >= width)] += value * value;
        }
    }
    (squares[0] / squares[1] * busy as f64).sqrt()
}

#[test]
fn the_manual_says_which_hooks_move_it() {
    // The other formats have a code for zero, as the default does.
    let formats = ["quantize", "powersgd-quantized"].into_iter().flat_map(|name| {
        ["int2", "sign"]
            .map(|format| (format!("`{name}`, {format}"), builtin(name).option("format", format)))
    });
    let mut moving = String::new();
    for (title, config) in
        BUILTINS.map(|name| (format!("`{name}`"), builtin(name))).into_iter().chain(formats)
    {
        let shares = [[96, ROWS - 1], [128, ROWS - 1], [96, 1]].map(|case| movement(&config, case));
        if shares != [0.0; 3] {
            let cell = |share| match share {
                0.0 => "0".into(),
                ..0.01 => format!("{share:.0e}"),
                _ => format!("{share:.2}"),
            };
            moving += &format!("| {title} | {} |\n", shares.map(cell).join(" | "));
        }
    }
    let table = format!("| --- | --- | --- | --- |\n{moving}\n");
    assert!(include_str!("../../../docs/hooks.md").contains(&table), "these move it:\n{moving}");
}
