//! The one HTTP stack, which zoo's own requests share with hf-hub: reqwest, on tokio.

use std::pin::pin;
use std::time::Duration;

use reqwest::header::{ACCEPT_ENCODING, HeaderMap, HeaderValue};
use reqwest::redirect::Policy;
use url::Url;

use super::environment;
use super::proxy::Proxies;
use super::retry::NAP;
use crate::context::check_cancelled;
use crate::error::{AddContext, Error, Result};

pub const USER_AGENT: &str = concat!("zoo/", env!("CARGO_PKG_VERSION"));
pub const MOST_REDIRECTS: usize = 10;
const TIME_TO_CONNECT: Duration = Duration::from_secs(10);
/// They decrypt what arrives, and unpack it for Xet.
const NETWORK_THREADS: usize = 8;

pub fn client(redirects: Policy) -> Result<reqwest::Client> {
    let proxies = Proxies::from_environment()?;
    let client = reqwest::Client::builder()
        .user_agent(USER_AGENT)
        .default_headers(HeaderMap::from_iter([(ACCEPT_ENCODING, HeaderValue::from_static("identity"))]))
        .redirect(redirects)
        .proxy(reqwest::Proxy::custom(move |url| proxies.of(url).cloned()))
        // HTTP/2 would squeeze all downloads through one connection.
        .http1_only()
        .connect_timeout(TIME_TO_CONNECT)
        .read_timeout(environment::timeout());
    client.build().map_err(|error| Error::new(root_cause(&error)).context("cannot set up HTTPS"))
}

/// Where `target` leads from `base`. It may not give up encryption.
pub fn joined(base: &Url, target: &str) -> Result<Url> {
    let url = base.join(target).ok().filter(|url| ["https", base.scheme()].contains(&url.scheme()));
    url.context("the server redirects to an unusable or unencrypted address")
}

/// "Connection refused", where the error itself says only that a request failed.
pub fn root_cause(error: &dyn std::error::Error) -> String {
    error.source().map_or_else(|| error.to_string(), root_cause)
}

/// The threads that serve connections. Dropping them ends all transfers.
pub struct Runtime {
    handle: tokio::runtime::Handle,
    owner: Option<tokio::runtime::Runtime>,
}

impl Runtime {
    pub fn start() -> Result<Self> {
        let runtime =
            tokio::runtime::Builder::new_multi_thread().worker_threads(NETWORK_THREADS).enable_all().build();
        let runtime = runtime.context("cannot start the threads")?;
        Ok(Self { handle: runtime.handle().clone(), owner: Some(runtime) })
    }

    /// Blocks until `work` is done, or the job is cancelled.
    pub fn wait<T>(&self, work: impl Future<Output = T>) -> Result<T> {
        self.wait_and(work, || Ok(()))
    }

    /// The same, calling `meanwhile` many times a second. Its error ends the wait.
    pub fn wait_and<T>(
        &self,
        work: impl Future<Output = T>,
        meanwhile: impl Fn() -> Result<()>,
    ) -> Result<T> {
        let mut work = pin!(work);
        loop {
            check_cancelled()?;
            match self.handle.block_on(async { tokio::time::timeout(NAP, &mut work).await }) {
                Ok(result) => return Ok(result),
                Err(_) => meanwhile()?,
            }
        }
    }
}

impl Drop for Runtime {
    /// Tokio's own drop would wait for a name lookup that hangs, and panics in a caller's async code.
    fn drop(&mut self) {
        if let Some(runtime) = self.owner.take() {
            runtime.shutdown_background();
        }
    }
}
