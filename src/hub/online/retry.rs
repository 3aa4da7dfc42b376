//! Which failures are worth another try, and how long to wait for it.

use std::fmt::Display;
use std::time::{Duration, Instant};

use crate::context::{Event, check_cancelled, report};
use crate::error::{Error, Result};

/// Tries in a row that bring nothing. The waits between them double.
const TRIES: u32 = 8;
/// Where nothing answers at all, the user should soon hear of it.
const TRIES_TO_FIRST_REACH: u32 = 2;
const FIRST_WAIT: Duration = Duration::from_millis(125);
/// The Hub counts requests over five minutes.
const LONGEST_WAIT: Duration = Duration::from_secs(310);
const SHORTEST_ANNOUNCED_WAIT: Duration = Duration::from_secs(2);
/// How soon a wait notices that its job was cancelled.
pub const NAP: Duration = Duration::from_millis(25);

pub enum Failure {
    /// Trying again may help, perhaps only after the time that the server named.
    Passing(Error, Option<Duration>),
    /// No connection could be made.
    Unreachable(Error),
    Final(Error),
}

impl Failure {
    pub fn passing(cause: impl Display) -> Self {
        Self::Passing(Error::new(cause).hint("check the connection and run the same command again"), None)
    }

    pub fn broken(cause: impl Display) -> Self {
        Self::passing(format!("the connection broke off ({cause})"))
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self::Final(error)
    }
}

impl From<Failure> for Error {
    fn from(failure: Failure) -> Self {
        let (Failure::Passing(error, _) | Failure::Unreachable(error) | Failure::Final(error)) = failure;
        error
    }
}

/// For questions to the Hub's API, which come first.
pub fn asking<T>(attempt: impl FnMut() -> Result<T, Failure>) -> Result<T, Failure> {
    retrying(TRIES_TO_FIRST_REACH, attempt)
}

/// For the content of a file, from a Hub that has answered before.
pub fn reading<T>(attempt: impl FnMut() -> Result<T, Failure>) -> Result<T, Failure> {
    retrying(TRIES, attempt)
}

fn retrying<T>(tries_to_reach: u32, mut attempt: impl FnMut() -> Result<T, Failure>) -> Result<T, Failure> {
    let (mut tried, mut waited) = (0, Duration::ZERO);
    loop {
        let result = attempt();
        tried += 1;
        let (error, named) = match &result {
            Err(Failure::Passing(error, named)) if tried < TRIES => (error, *named),
            Err(Failure::Unreachable(error)) if tried < tries_to_reach => (error, None),
            _ => return result,
        };
        let wait = named.unwrap_or_default().max(FIRST_WAIT * (1 << (tried - 1)));
        waited += wait;
        if waited > LONGEST_WAIT {
            return result;
        }
        if wait >= SHORTEST_ANNOUNCED_WAIT {
            report(Event::Note(&format!("{error}; trying again in {} s", wait.as_secs())));
        }
        let until = Instant::now() + wait;
        while Instant::now() < until {
            check_cancelled()?;
            std::thread::sleep(NAP);
        }
    }
}
