//! What stands for [`Endpoint`] in a build that has no HTTP client.

use std::fmt;
use std::time::Duration;

use serde_json::Value;

use crate::error::{Error, Result, bail};
use crate::option::SERVER;

/// There is none, so its methods are never called.
pub enum Endpoint {}

pub struct Refusal {
    pub status: u16,
    pub error: Error,
}

impl Endpoint {
    pub fn new(_url: &str, _timeout: Duration) -> Result<Self> {
        bail!(
            "{SERVER} needs an HTTP client, and this zoo was built without one";
            "build zoo with the feature `hub`, which is the default"
        )
    }

    pub fn ask(&self, _route: &str, _body: Option<&Value>) -> Result<Result<Value, Refusal>> {
        match *self {}
    }

    pub fn quote(&self, _text: &str) -> String {
        match *self {}
    }
}

impl fmt::Display for Endpoint {
    fn fmt(&self, _: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {}
    }
}
