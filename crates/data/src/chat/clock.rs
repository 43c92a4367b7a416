//! The time that a template's `strftime_now` prints. It affects the tokens, so it is fixed for the whole run.

use anyhow::{Context, Result};
use jiff::tz::TimeZone;
use jiff::{Timestamp, ZonedDateTime};
use serde::{Deserialize, Serialize};

const VARIABLE: &str = "SOURCE_DATE_EPOCH";

/// Seconds since 1970, shown as in UTC. Unlike an instant, it prints the same in every time zone.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct TemplateTime(i64);

impl TemplateTime {
    /// Returns `SOURCE_DATE_EPOCH` if it is set, or else the `recorded` time, or else the start of today.
    pub(crate) fn choose(recorded: Option<Self>) -> Result<Self> {
        let Ok(seconds) = std::env::var(VARIABLE) else {
            return recorded.map_or_else(|| Self::start_of_day(Timestamp::now().as_second()), Ok);
        };
        let time = seconds.parse().ok().map(Self).filter(|time| time.zoned().is_ok());
        time.with_context(|| format!("{VARIABLE}={seconds} is not a number of seconds"))
    }

    /// Returns midnight of the local day that contains this instant.
    pub fn start_of_day(unix_seconds: i64) -> Result<Self> {
        let date = Timestamp::from_second(unix_seconds)?.to_zoned_datetime(TimeZone::system()).date();
        Ok(Self(date.to_zoned_datetime(TimeZone::UTC)?.timestamp().as_second()))
    }

    /// Returns the setting of the environment that fixes the time at this one.
    pub fn as_variable(self) -> String {
        format!("{VARIABLE}={}", self.0)
    }

    pub(super) fn zoned(self) -> Result<ZonedDateTime> {
        Ok(Timestamp::from_second(self.0)?.to_zoned_datetime(TimeZone::UTC))
    }
}
