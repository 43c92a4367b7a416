//! Which failed requests are retried, and after how long.

use std::error::Error;
use std::time::Duration;

use reqwest::StatusCode;
use reqwest::header::HeaderMap;

use super::announce;

const FIRST_BACK_OFF: Duration = Duration::from_millis(if cfg!(test) { 1 } else { 500 });
/// The limit on the sum of consecutive waits. The Hub counts requests in windows of five minutes.
pub(super) const LONGEST_WAIT: Duration = Duration::from_secs(15 * 60);
const TRIES_WHEN_BUSY: u32 = 7;
const TRIES_WHEN_BROKEN: u32 = 4;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Cause {
    /// The Hub answered with a status that will not change.
    Refused(StatusCode),
    /// The Hub is overloaded, and may have said for how long.
    Busy(Option<Duration>),
    /// There is no connection, or it is silent.
    Unreachable,
    /// The connection ended before the answer did.
    Interrupted,
    /// A retry would fail in the same way.
    Permanent,
}

impl Cause {
    pub(super) fn of_status(status: StatusCode, wait: Option<Duration>) -> Self {
        match status.as_u16() {
            408 | 429 | 500 | 502.. => Self::Busy(wait),
            _ => Self::Refused(status),
        }
    }
}

#[derive(Debug)]
pub(super) struct Failure {
    pub cause: Cause,
    pub why: String,
}

impl Failure {
    pub(super) fn permanent(why: impl ToString) -> Self {
        Self { cause: Cause::Permanent, why: why.to_string() }
    }

    /// Classifies a connection error. `what` begins the message.
    pub(super) fn of_connection(what: &str, error: &(dyn Error + 'static)) -> Self {
        let fault = net::RequestFailure::of(error);
        let never_connected = error.downcast_ref().is_some_and(reqwest::Error::is_connect);
        let cause = match fault {
            _ if fault.is_permanent => Cause::Permanent,
            _ if fault.timed_out || never_connected => Cause::Unreachable,
            _ => Cause::Interrupted,
        };
        Self { cause, why: format!("{what} ({})", fault.why) }
    }

    pub(super) fn has_status(&self, statuses: &[u16]) -> bool {
        matches!(self.cause, Cause::Refused(status) if statuses.contains(&status.as_u16()))
    }
}

impl std::fmt::Display for Failure {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.write_str(&self.why)
    }
}

impl Error for Failure {}

/// How much the cache holds if the Hub does not answer. The more it holds, the less a retry is worth.
#[derive(Clone, Copy, Default, PartialEq)]
pub(super) enum Fallback {
    #[default]
    Nothing,
    /// The cache holds some files, which may not be enough.
    Part,
    Enough,
}

/// The retry state of one request.
#[derive(Default)]
pub(super) struct Retries {
    fallback: Fallback,
    busy: u32,
    broken: u32,
    waited: Duration,
}

impl Retries {
    pub(super) fn with(fallback: Fallback) -> Self {
        Self { fallback, ..Self::default() }
    }

    pub(super) fn run<T>(mut self, mut attempt: impl FnMut() -> Result<T, Failure>) -> Result<T, Failure> {
        loop {
            match attempt() {
                Err(failure) => self.wait_after(failure)?,
                done => return done,
            }
        }
    }

    /// Sleeps until the next attempt is due, or returns the failure if there is to be none.
    pub(super) fn wait_after(&mut self, mut failure: Failure) -> Result<(), Failure> {
        let (failures, tries, asked) = match (failure.cause, self.fallback) {
            (Cause::Refused(_) | Cause::Permanent, _)
            | (Cause::Unreachable, Fallback::Part)
            | (_, Fallback::Enough) => return Err(failure),
            (Cause::Busy(asked), _) => (&mut self.busy, TRIES_WHEN_BUSY, asked),
            (Cause::Unreachable | Cause::Interrupted, _) => (&mut self.broken, TRIES_WHEN_BROKEN, None),
        };
        let wait = asked.unwrap_or(FIRST_BACK_OFF * (1 << *failures));
        *failures += 1;
        self.waited += wait;
        if *failures == tries {
            failure.why += &format!("; gave up after {tries} tries");
        } else if self.waited > LONGEST_WAIT {
            failure.why += &format!("; it asks for a wait of {} s, so try again later", wait.as_secs());
        } else {
            announce(format!("Waiting {:.1} s to try again: {failure}", wait.as_secs_f64()));
            std::thread::sleep(wait);
            return Ok(());
        }
        Err(failure)
    }
}

/// The wait that an answer asks for. `RateLimit: "api";r=0;t=55` says that no request remains for 55 seconds,
/// rounded down. It comes with every answer, so it counts only when `r` is 0.
pub(super) fn asked_wait(headers: &HeaderMap) -> Option<Duration> {
    let reset = |limit: &str| {
        let field = |name| {
            let mut fields = limit.split(';').filter_map(|field| field.split_once('='));
            fields.find(|(key, _)| key.trim() == name)?.1.trim().parse::<u32>().ok()
        };
        (field("r")? == 0).then_some(Duration::from_secs(u64::from(field("t")?) + 1))
    };
    let limits = net::header(headers, "ratelimit").unwrap_or_default();
    limits.split(',').filter_map(reset).chain(net::retry_after(headers)).max()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_longest_wait_that_is_asked_for_counts() {
        for (limit, after, seconds) in [
            (r#""api";r=0;t=55"#, "", Some(56)),
            (r#""api";r=9;t=55"#, "", None),
            (r#""api";r=9;t=55"#, "3", Some(3)),
            (r#""a";r=1;t=99, "b"; r = 0; t = 7"#, "3", Some(8)),
            (r#""api";r=0;t=99999999999999999999"#, "-1", None),
        ] {
            let mut headers = HeaderMap::new();
            headers.insert("ratelimit", limit.parse().unwrap());
            headers.insert("retry-after", after.parse().unwrap());
            assert_eq!(asked_wait(&headers), seconds.map(Duration::from_secs), "{limit} {after}");
        }
    }
}
