use crate::DType;
use crate::conformance::harness::{Dice, cases, once};

#[test]
fn read_returns_what_upload_stored() {
    cases(140, |twin, dice| {
        let (dtype, shape) = (dice.in_turn(&DType::ALL), dice.shape());
        let tensor = dice.filled(twin, dtype, &shape, Dice::any_value);
        twin.check(&tensor);
        twin.check_all();
    });
}

#[test]
fn stores_round_floats_and_truncate_and_saturate_integers() {
    const INF: f64 = f64::INFINITY;
    let values = [-1.9, 257.0, 2049.0, 1e10, -INF];
    let stored = [
        (DType::F32, [(-1.9f32).into(), 257.0, 2049.0, 1e10, -INF]),
        (DType::F16, [-1.900390625, 257.0, 2048.0, INF, -INF]),
        (DType::BF16, [-1.8984375, 256.0, 2048.0, 9999220736.0, -INF]),
        (DType::I32, [-1.0, 257.0, 2049.0, 2147483647.0, -2147483648.0]),
        (DType::I64, [-1.0, 257.0, 2049.0, 1e10, i64::MIN as f64]),
        (DType::I8, [-1.0, 127.0, 127.0, 127.0, -128.0]),
        (DType::U8, [0.0, 255.0, 255.0, 255.0, 0.0]),
    ];
    once(|twin, _| {
        for (dtype, expected) in stored {
            let tensor = twin.constant(dtype, &[5], &values);
            assert_eq!(twin.read(&tensor), expected, "{dtype}");
        }
    });
}

#[test]
fn scratch_starts_as_zeros_in_reused_memory() {
    cases(28, |twin, dice| {
        let (dtype, shape) = (dice.in_turn(&DType::ALL), dice.shape());
        let tensor = dice.view(twin, dtype, &shape);
        assert_eq!(twin.read(&tensor), vec![0.0; tensor.len()]);
    });
}

#[test]
fn a_checksum_depends_on_every_value_and_its_place() {
    once(|twin, _| {
        let rig = &mut twin.rig;
        let mut checksum = |change: fn(&mut [f64])| {
            let mut values: Vec<f64> = (0..40_000).map(f64::from).collect();
            change(&mut values);
            let start = rig.allocate(DType::F32, values);
            let regions = [start..start + 12, start..start, start + 12..start + 160_000];
            // SAFETY: the regions lie in that allocation.
            unsafe { rig.lane.backend.checksum(&regions) }.unwrap()
        };
        let plain = checksum(|_| ());
        assert_eq!(checksum(|_| ()), plain);
        assert_ne!(checksum(|values| values[0] = 1e-45), plain);
        assert_ne!(checksum(|values| values[39_999] += 1.0), plain);
        assert_ne!(checksum(|values| values.swap(100, 356)), plain);
    });
}
