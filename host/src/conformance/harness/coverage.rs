//! Which choices of a test's lists its cases have taken so far.

use std::collections::BTreeMap;
use std::panic::Location;

/// Lists are told apart by the place that names them, and by their length.
#[derive(Default)]
pub struct Coverage(BTreeMap<(&'static Location<'static>, usize), Vec<bool>>);

impl Coverage {
    pub fn note(&mut self, list: &'static Location<'static>, len: usize, choice: usize) {
        self.0.entry((list, len)).or_insert_with(|| vec![false; len])[choice] = true;
    }

    /// Names a choice that no case has taken.
    pub fn gap(&self) -> Option<String> {
        self.0.iter().find_map(|((list, _), taken)| {
            let choice = taken.iter().position(|is_taken| !is_taken)?;
            Some(format!("choice {choice} of the list at {list}"))
        })
    }
}

/// Two lists as one, for a test that needs every combination.
pub fn pairs<A: Copy, B: Copy>(first: &[A], second: &[B]) -> Vec<(A, B)> {
    second.iter().flat_map(|&b| first.iter().map(move |&a| (a, b))).collect()
}

#[cfg(test)]
mod tests {
    use std::collections::{BTreeMap, BTreeSet};
    use std::sync::Mutex;

    use super::super::{backends, cases};

    #[test]
    fn every_backend_takes_a_long_list_whole_though_only_some_cases_use_it() {
        let choices = Vec::from_iter(0..21);
        let taken = Mutex::new(BTreeMap::<String, BTreeSet<i32>>::new());
        cases(50, |_, dice| {
            if dice.in_turn(&[true, false]) {
                let backend = std::thread::current().name().unwrap().to_owned();
                taken.lock().unwrap().entry(backend).or_default().insert(dice.in_turn(&choices));
            }
        });
        let counts = Vec::from_iter(taken.into_inner().unwrap().values().map(BTreeSet::len));
        assert_eq!(counts, vec![choices.len(); backends().len()]);
    }

    #[test]
    #[should_panic(expected = "never take choice 2 of the list at")]
    fn a_test_with_too_few_cases_for_its_list_fails() {
        cases(2, |_, dice| assert!(dice.in_turn(&[1, 2, 3]) < 3));
    }
}
