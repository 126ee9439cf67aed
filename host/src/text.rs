//! Pieces of messages and tables.

/// Text from a hook or a file, made safe to show on one line of a terminal.
pub fn printable(text: &str) -> String {
    const LONGEST: usize = 2000;
    let reorders = |c: char| matches!(c, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
    let mut shown = String::with_capacity(text.len().min(LONGEST));
    for (position, c) in text.chars().enumerate() {
        if position == LONGEST {
            shown.push_str("...");
            break;
        } else if c.is_control() || reorders(c) {
            shown.extend(c.escape_default());
        } else {
            shown.push(c);
        }
    }
    shown
}

/// "a", "a and b", "a, b and c".
pub fn list<T: ToString>(items: impl IntoIterator<Item = T>) -> String {
    let items: Vec<String> = items.into_iter().map(|item| item.to_string()).collect();
    match &items[..] {
        [] => "none".into(),
        [only] => only.clone(),
        [rest @ .., last] => format!("{} and {last}", rest.join(", ")),
    }
}

/// "1 step", "2 steps".
pub fn count(count: u64, unit: &str) -> String {
    format!("{count} {unit}{}", if count == 1 { "" } else { "s" })
}

/// "rank 2", "ranks 0, 1 and 3", "ranks 0 to 62".
pub fn ranks(ranks: &[usize]) -> String {
    let runs = ranks.chunk_by(|a, b| a + 1 == *b).flat_map(|run| match run {
        [first, _, _, .., last] => vec![format!("{first} to {last}")],
        _ => run.iter().map(usize::to_string).collect(),
    });
    format!("{} {}", if ranks.len() == 1 { "rank" } else { "ranks" }, list(runs))
}

/// The fix for an unknown name: the nearest known one, or else all of them.
pub fn suggest<'a>(unknown: &str, known: impl IntoIterator<Item = &'a str>) -> String {
    // Comparing two names takes the product of their lengths.
    const LONGEST: usize = 100;
    let fold = |name: &str| name.chars().take(LONGEST).collect::<String>().to_lowercase();
    let known: Vec<&str> = known.into_iter().collect();
    let unknown = fold(unknown);
    let closeness = |name: &str| {
        let name = fold(name);
        let shorter = name.len().min(unknown.len());
        let is_part = shorter >= 3 && (name.contains(&unknown) || unknown.contains(&name));
        strsim::normalized_damerau_levenshtein(&unknown, &name) + if is_part { 0.6 } else { 0.0 }
    };
    match known.iter().max_by(|a, b| closeness(a).total_cmp(&closeness(b))) {
        Some(nearest) if closeness(nearest) >= 0.6 => format!("did you mean `{nearest}`?"),
        Some(_) => format!("choose from {}", list(known)),
        None => "there are none, so remove it".into(),
    }
}

/// A byte count in decimal units.
pub fn bytes(count: f64) -> String {
    let units = [(1e12, "TB"), (1e9, "GB"), (1e6, "MB"), (1e3, "kB")];
    match units.into_iter().find(|&(size, _)| count >= size) {
        Some((size, unit)) => format!("{:.2} {unit}", count / size),
        None => format!("{count} B"),
    }
}

/// Rows of cells in aligned columns.
pub fn table<Row: AsRef<[String]>>(rows: impl IntoIterator<Item = Row>) -> String {
    let rows: Vec<Row> = rows.into_iter().collect();
    let width = |column: usize| {
        let cells = rows.iter().filter_map(|row| row.as_ref().get(column));
        cells.map(|cell| cell.chars().count()).max().unwrap_or(0)
    };
    let columns = rows.iter().map(|row| row.as_ref().len()).max().unwrap_or(0);
    let widths: Vec<usize> = (0..columns).map(width).collect();
    let line = |row: &Row| {
        let padded = |(cell, &width)| format!("{cell:width$}  ");
        let cells: String = row.as_ref().iter().zip(&widths).map(padded).collect();
        format!("{}\n", cells.trim_end())
    };
    rows.iter().map(line).collect()
}

/// Four significant digits, or all the digits of a whole number.
pub fn short(value: f64) -> String {
    match format!("{value:.3e}").parse::<f64>() {
        _ if value.fract() == 0.0 && value.abs() < 1e15 => value.to_string(),
        Ok(rounded) => format!("{rounded:?}"),
        Err(_) => value.to_string(),
    }
}

/// Three significant digits, with their trailing zeros, so that a column reads evenly.
pub fn figure(value: f64) -> String {
    let rounded: f64 = format!("{value:.2e}").parse().unwrap_or(value);
    match rounded.abs() {
        0.0 => "0".into(),
        size if (1e-3..1e6).contains(&size) => {
            format!("{rounded:.*}", (2.0 - size.log10().floor()).max(0.0) as usize)
        }
        _ => format!("{rounded:.1e}"),
    }
}

pub fn key_and_value(argument: &str) -> Result<(String, String), &'static str> {
    let (key, value) =
        argument.split_once('=').ok_or("write it as KEY=VALUE, with no spaces around the `=`")?;
    Ok((key.trim().into(), value.into()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn control_characters_are_escaped() {
        assert_eq!(printable("a\x1b[2J\nb\u{202e}é"), "a\\u{1b}[2J\\nb\\u{202e}é");
    }

    #[test]
    fn figures_keep_three_digits() {
        let shown = [0.0, 0.5, 0.9996, 12.345, 1234.0, 0.00123, 3.21e-8, f64::NAN].map(figure);
        assert_eq!(shown, ["0", "0.500", "1.00", "12.3", "1230", "0.00123", "3.2e-8", "NaN"]);
    }

    #[test]
    fn ranks_read_as_a_sentence() {
        assert_eq!(ranks(&[2]), "rank 2");
        assert_eq!(ranks(&[0, 1, 3]), "ranks 0, 1 and 3");
        assert_eq!(ranks(&[0, 1, 2, 3, 4, 9]), "ranks 0 to 4 and 9");
    }

    #[test]
    fn suggestions_find_typos_and_parts() {
        let known = ["matrix_approximation_rank", "warm_start"];
        assert_eq!(suggest("warm_strat", known), "did you mean `warm_start`?");
        assert_eq!(suggest("rank", known), "did you mean `matrix_approximation_rank`?");
        assert_eq!(suggest("zzz", known), "choose from matrix_approximation_rank and warm_start");
    }
}
