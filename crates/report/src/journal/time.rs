//! Times, which the journal holds as Unix seconds.

use std::time::SystemTime;

/// The current time, to the microsecond.
pub(crate) fn now() -> f64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_micros() as f64 / 1e6
}

/// Formats `time` in UTC, with a `strftime` pattern.
pub(crate) fn format_time(time: f64, format: &str) -> String {
    jiff::Timestamp::from_microsecond((time * 1e6).round() as i64)
        .unwrap_or_default()
        .strftime(format)
        .to_string()
}
