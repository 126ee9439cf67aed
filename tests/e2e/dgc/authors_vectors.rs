use std::collections::BTreeSet;

use safetensors::SafeTensors;
use serde_json::Value;

use super::*;

/// An f32 value and an i64 index.
const ENTRY_BYTES: u64 = 12;

fn tensor<T: bytemuck::Pod>(name: &Value) -> Vec<T> {
    let bytes = std::fs::read(repository().join("tests/vectors/dgc.safetensors")).unwrap();
    let file = SafeTensors::deserialize(&bytes).unwrap();
    bytemuck::pod_collect_to_vec(file.tensor(name.as_str().unwrap()).unwrap().data())
}

fn cases(kind: &str, count: usize) -> Vec<Value> {
    let cases = vectors("dgc.json")[kind].as_array().unwrap().clone();
    assert_eq!(cases.len(), count);
    cases
}

fn config_of(case: &Value) -> Config {
    let set =
        |config: Config, (name, value): (&String, &Value)| config.option(name, value.to_string());
    case["options"].as_object().unwrap().iter().fold(Config::new("dgc").unwrap(), set)
}

#[test]
fn every_run_is_reproduced() {
    const RANKS: usize = 3;
    for case in cases("runs", 4) {
        let parameters = parameters_in(&case["parameters"]);
        let length = parameters.iter().map(Parameter::numel).sum();
        let mut group = Group::new(&config_of(&case), &parameters, RANKS);
        let (inputs, outputs) = (tensor::<f32>(&case["gradients"]), tensor::<f32>(&case["output"]));
        for (inputs, expected) in inputs.chunks(RANKS * length).zip(outputs.chunks(length)) {
            let output = group.step(&inputs.chunks(length).map(Vec::from).collect::<Vec<_>>());
            assert_eq!(non_zero_indices(&output), non_zero_indices(expected), "{case}");
            assert_close(&output, &wide(expected), 2e-6, &case.to_string());
        }
        assert_eq!(group.stats().steps, 4);
    }
}

#[test]
fn every_selection_is_reproduced_from_every_start() {
    const STRIDE: usize = 33;
    let parameters = model(&[&[64, 128]]);
    let probe = Config::new(test_hook("tour")).unwrap().option("draw_below", STRIDE as i64);
    let mut probe = Group::new(&probe, &parameters, 1);
    let mut starts = Vec::new();
    while BTreeSet::from_iter(&starts).len() < STRIDE {
        assert!(starts.len() < 1000, "some starts are never drawn");
        probe.seeded_step(0);
        starts.push(probe.stats().metrics["p0"] as usize);
    }

    for case in cases("selection", 6) {
        let config = config_of(&case).option("use_error_feedback", false);
        let mut group = Group::new(&config, &parameters, 1);
        let input = [tensor::<f32>(&case["input"])];
        let table = tensor::<i32>(&case["indices_by_start"]);
        let rows: Vec<_> = table.chunks(table.len() / STRIDE).collect();
        for &start in &starts {
            let expected: Vec<usize> =
                rows[start].iter().filter_map(|&index| index.try_into().ok()).collect();
            let output = group.step(&input);
            assert_eq!(non_zero_indices(&output), expected, "start {start} of {case}");
            assert!(expected.iter().all(|&index| output[index] == input[0][index]));
        }
    }
}

#[test]
fn every_warm_up_is_followed() {
    const LENGTH: usize = 3001;
    for case in cases("warmup", 5) {
        let mut group = Group::new(&config_of(&case), &model(&[&[1, LENGTH]]), 2);
        let ratios: Vec<f64> = serde_json::from_value(case["ratio_by_epoch"].clone()).unwrap();
        for (ratio, epoch) in ratios.into_iter().zip(0..) {
            let before = group.stats().sent_bytes;
            group.set_epoch(epoch);
            group.seeded_step(epoch);
            let stats = group.stats();
            // The guest's `pow` may round the last bit the other way.
            let found = stats.metrics["compress_ratio"];
            assert_close(&[found], &[ratio], ratio * 2.0 * f64::EPSILON, &case.to_string());
            let sparse = ENTRY_BYTES * (LENGTH as f64 * ratio).ceil() as u64;
            let expected = if ratio < 1.0 { sparse } else { 4 * LENGTH as u64 };
            assert_eq!(stats.sent_bytes - before, expected, "epoch {epoch} of {case}");
        }
    }
}

#[test]
fn every_plan_sends_its_k() {
    for case in cases("plans", 78) {
        let number = |key: &str| case[key].as_f64().unwrap();
        let config = dgc(number("compress_ratio"))
            .option("sample_ratio", number("sample_ratio"))
            .option("use_error_feedback", false);
        let mut zeros = vec![0f32; number("numel") as usize];
        let mut group = Group::new(&config, &model(&[&[1, zeros.len()]]), 1);
        group.ranks[0].reduce(gradhook::Bucket::new(&[0], &mut zeros)).unwrap();
        assert_eq!(group.stats().sent_bytes, ENTRY_BYTES * number("num_selects") as u64, "{case}");
    }
}
