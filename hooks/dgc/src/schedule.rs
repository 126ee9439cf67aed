//! The compression ratio in each epoch.

use gradhook_sdk::{NumberOrList, OptionError, ensure};

use crate::Options;

pub fn check(options: &Options) -> Result<(), OptionError> {
    let coefficients = match &options.warmup_coeff {
        None => &[][..],
        Some(NumberOrList::Number(coefficient)) => std::slice::from_ref(coefficient),
        Some(NumberOrList::List(ratios)) => {
            let covers = ratios.len() as i64 >= options.warmup_epochs;
            ensure(covers, "warmup_coeff", "must list a ratio for each of the warmup_epochs")?;
            ratios
        }
    };
    let in_range = coefficients.iter().all(|&coefficient| coefficient > 0.0 && coefficient <= 1.0);
    ensure(in_range, "warmup_coeff", "must be above 0 and at most 1")
}

pub fn ratio_at(options: &Options, epoch: u64) -> f64 {
    let given = options.compress_ratio;
    let ratio = if given > 1.0 { 1.0 / given } else { given };
    let warmup_epochs = options.warmup_epochs.max(0) as u64;
    if epoch >= warmup_epochs {
        return ratio;
    }
    let coefficient = match &options.warmup_coeff {
        Some(NumberOrList::List(ratios)) => return ratios[epoch as usize],
        Some(NumberOrList::Number(coefficient)) => *coefficient,
        None => ratio.powf(1.0 / (warmup_epochs + 1) as f64),
    };
    coefficient.powf((epoch + 1) as f64).max(ratio)
}

#[cfg(test)]
pub mod tests {
    use serde_json::Value;

    use super::*;

    pub fn vectors() -> Value {
        serde_json::from_str(include_str!("../../../tests/vectors/dgc.json")).unwrap()
    }

    #[test]
    fn matches_the_authors_schedules() {
        let numbers = |list: &Value| -> Vec<f64> { serde_json::from_value(list.clone()).unwrap() };
        let vectors = vectors();
        let cases = vectors["warmup"].as_array().unwrap();
        assert_eq!(cases.len(), 5);
        for case in cases {
            let given = &case["options"];
            let options = Options {
                compress_ratio: given["compress_ratio"].as_f64().unwrap(),
                warmup_epochs: given["warmup_epochs"].as_i64().unwrap(),
                warmup_coeff: given.get("warmup_coeff").map(|value| match value.as_f64() {
                    Some(number) => NumberOrList::Number(number),
                    None => NumberOrList::List(numbers(value)),
                }),
                ..Options::default()
            };
            let ratios: Vec<f64> = (0..8).map(|epoch| ratio_at(&options, epoch)).collect();
            assert_eq!(ratios, numbers(&case["ratio_by_epoch"]), "{given}");
        }
    }
}
