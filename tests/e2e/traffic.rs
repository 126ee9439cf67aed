use crate::support::*;

fn warnings_after_three_steps(config: &Config, ranks: usize) -> (Vec<String>, gradhook::Stats) {
    let mut group = Group::new(config, &model(&[&[100, 100]]), ranks);
    (0..3).for_each(|step| drop(group.seeded_step(step)));
    (group.logged(0, Level::Warning), group.stats())
}

#[test]
fn an_all_gather_on_many_ranks_gets_one_warning() {
    // 500 values and indices are 6 kB, and a ring all-reduce of the 40 kB moves under 80 kB.
    let (warnings, stats) = warnings_after_three_steps(&builtin("dgc"), 4);
    assert_eq!((warnings.len(), stats.link_bytes), (0, 3 * 3 * 6000));
    let (warnings, stats) = warnings_after_three_steps(&builtin("dgc"), 16);
    assert_eq!((warnings.len(), stats.link_bytes), (1, 3 * 15 * 6000));
    assert_mentions(
        &warnings[0],
        &["on 16 ranks", "more bytes than plain averaging", "90.00 kB", "75.00 kB"],
    );
}

#[test]
fn plain_averaging_gets_none() {
    let (warnings, stats) = warnings_after_three_steps(&builtin("dense"), 4);
    assert_eq!((warnings.len(), stats.link_bytes), (0, 3 * 60_000));
}
