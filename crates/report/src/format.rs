//! Numbers, times and words as people read them.

use std::time::Duration;

use indicatif::HumanCount;

/// The first `count` characters of `text`, and an ellipsis if it has more.
pub(crate) fn first_chars(text: &str, count: usize) -> String {
    match text.char_indices().nth(count) {
        Some((end, _)) => format!("{}…", &text[..end]),
        None => text.into(),
    }
}

/// The last `count` characters of `text`, after an ellipsis if it has more.
pub(crate) fn last_chars(text: &str, count: usize) -> String {
    match text.char_indices().nth_back(count) {
        Some((start, cut)) => format!("…{}", &text[start + cut.len_utf8()..]),
        None => text.into(),
    }
}

pub fn format_count(n: u64, noun: &str) -> String {
    format!("{} {noun}{}", HumanCount(n), if n == 1 { "" } else { "s" })
}

pub fn shell_quote(word: &str) -> String {
    if word.chars().all(|c| c.is_ascii_alphanumeric() || "_-./:".contains(c)) {
        word.into()
    } else {
        format!("'{}'", word.replace('\'', r"'\''"))
    }
}

/// Formats `x` with about five significant digits.
pub(crate) fn format_float(x: f64) -> String {
    match x.abs() {
        0.0 | 0.01..10.0 => format!("{x:.4}"),
        10.0..100.0 => format!("{x:.3}"),
        100.0..1e4 => format!("{x:.1}"),
        _ => format!("{x:.2e}"),
    }
}

/// Takes the tokens a second that are trained on, and those that are computed if prefixes are shared.
pub(crate) fn format_speed(trained: f64, computed: Option<f64>) -> String {
    let whole = |speed: f64| HumanCount(speed.round() as u64);
    match computed {
        Some(computed) => format!("{} tok/s ({} computed)", whole(trained), whole(computed)),
        None => format!("{} tok/s", whole(trained)),
    }
}

pub(crate) fn format_share_of_peak(share: f64) -> String {
    format!("{:.0}% of peak", 100.0 * share)
}

pub fn format_duration(seconds: f64) -> String {
    let whole = Duration::try_from_secs_f64(seconds.round()).unwrap_or_default().as_secs();
    match whole {
        _ if (0.0..0.995).contains(&seconds) => format!("{seconds:.2}s"),
        0..10 if seconds >= 0.0 => format!("{seconds:.1}s"),
        0..60 => format!("{whole}s"),
        60..3600 => format!("{}m{:02}s", whole / 60, whole % 60),
        _ => format!("{}h{:02}m", whole / 3600, whole / 60 % 60),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn durations_keep_two_digits_or_more() {
        let texts = [0.164, 0.996, 7.26, 42.0, 75.0, 7500.0].map(format_duration);
        assert_eq!(texts, ["0.16s", "1.0s", "7.3s", "42s", "1m15s", "2h05m"]);
    }
}
