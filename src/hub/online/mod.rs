//! Fetches from the Hub, into the cache that Python's `huggingface_hub` uses.
//!
//! [`fetch`] gets a commit's [`listing`] and picks the files. Each is a [`download`] into the [`cache`], or
//! stays [`remote`]. The `hf-hub` crate downloads whole files, over Xet where the Hub offers it. All other
//! requests are our own [`client`]'s, and docs/hub.md says what `hf-hub` lacks for each.

mod answer;
mod cache;
mod checksum;
mod client;
mod download;
mod environment;
mod fetch;
mod http;
mod listing;
mod proxy;
mod remote;
mod retry;

pub use self::fetch::fetch;
pub use self::http::{Runtime, USER_AGENT, root_cause};
