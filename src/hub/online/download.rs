//! Downloads one whole file, and checks it.
//!
//! hf-hub has the first try, over Xet or else plain HTTP. It cannot resume, so whatever is then missing
//! comes through our own ranged requests, which also wait out a failing Hub and word its refusals.

use std::fs::{self, File};
use std::io::{Read, Write};
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Instant;

use futures_util::StreamExt;
use hf_hub::progress::{ProgressEvent, ProgressHandler};
use hf_hub::{HFClient, HFRepository, RepoTypeModel};
use reqwest::redirect::{Attempt, Policy};

use super::cache::{Cache, cannot_write, length_of};
use super::checksum::{Checksum, Hash};
use super::client::{Client, Description, Link};
use super::listing::Listed;
use super::proxy::Proxies;
use super::{environment, http};
use crate::context::{Event, check_cancelled, report};
use crate::error::{AddContext, Error, Result, ensure};

/// The Hub sends a larger file only over Xet.
const LARGEST_PLAIN: u64 = 50_000_000_000;

/// Who has the first try at a file.
#[derive(PartialEq)]
enum Route {
    Xet,
    /// hf-hub, over plain HTTP.
    Plain,
    /// Our own requests alone.
    Ranges,
}

pub struct Downloader {
    client: Arc<Client>,
    repository: HFRepository<RepoTypeModel>,
    commit: String,
    /// Where a firewall blocks Xet, each further file would wait for it in vain.
    has_xet_failed: AtomicBool,
}

impl Downloader {
    pub fn new(client: &Arc<Client>, cache: &Cache, commit: &str) -> Result<Self> {
        // At a second redirect within the file store, reqwest would send the token again.
        let hub = client.endpoint.origin();
        let only_from_the_hub = move |attempt: Attempt| {
            let from = attempt.previous();
            let is_safe = from
                .iter()
                .all(|url| url.origin() == hub && http::joined(url, attempt.url().as_str()).is_ok());
            if is_safe && from.len() < http::MOST_REDIRECTS { attempt.follow() } else { attempt.stop() }
        };
        let hf_hub = HFClient::builder()
            .client(http::client(Policy::custom(only_from_the_hub))?)
            .endpoint(client.endpoint.as_str())
            // Given no token, hf-hub looks for one by rules of its own. One that fits no header is left out.
            .token(client.token.as_deref().unwrap_or("\n"))
            .user_agent(http::USER_AGENT)
            .cache_dir(&cache.staging)
            .retry_max_attempts(0);
        let (owner, name) = hf_hub::split_id(&client.id.repository);
        Ok(Self {
            client: client.clone(),
            repository: hf_hub.build().map_err(Error::new)?.model(owner, name),
            commit: commit.into(),
            has_xet_failed: AtomicBool::new(false),
        })
    }

    /// Fetches what the file at `partial` lacks. `reach` hears how far into the file the download is.
    pub fn complete(&self, file: &Listed, partial: &Path, reach: &dyn Fn(u64)) -> Result<()> {
        let link = self.client.link(&self.commit, &file.path);
        let may_start_over = length_of(partial).unwrap_or(0) == 0 || file.size > LARGEST_PLAIN;
        let route = if may_start_over { self.route(file, &link) } else { Route::Ranges };
        if route == Route::Xet
            && let Err(error) = self.over_xet(file, partial, reach)
        {
            check_cancelled()?;
            self.has_xet_failed.store(true, Relaxed);
            report(Event::Note(&format!("{}: {error}; going on without Xet", file.path)));
        }
        let mut out = Partial::open(partial, file, reach)?;
        if route == Route::Plain && out.length == 0 {
            self.over_http(file, &mut out)?;
        }
        self.client.read(&link, file.size, out.length..file.size, u64::MAX, |bytes| out.append(bytes))?;
        out.finish(&file.blob)
    }

    fn route(&self, file: &Listed, link: &Link) -> Route {
        if file.hash != Some(Hash::Sha256) {
            return Route::Plain;
        }
        // hf-hub cannot be told to leave Xet alone.
        if !environment::allows_xet() || self.has_xet_failed.load(Relaxed) && file.size <= LARGEST_PLAIN {
            return Route::Ranges;
        }
        match self.client.describe(link) {
            Ok(Description { xet_commit: None, .. }) => Route::Plain,
            // hf-hub makes paths of these two headers, without looking at them.
            Ok(Description { xet_commit: Some(commit), hash, .. })
                if commit == self.commit && hash == file.blob =>
            {
                Route::Xet
            }
            _ => Route::Ranges,
        }
    }

    /// Appends to `out` for as long as all goes well.
    fn over_http(&self, file: &Listed, out: &mut Partial) -> Result<()> {
        let runtime = &self.client.runtime;
        let request = self.repository.download_file_stream().filename(&file.path).revision(&self.commit);
        let Ok((length, mut body)) = runtime.wait(request.send())? else { return Ok(()) };
        while length == Some(file.size)
            && let Some(Ok(bytes)) = runtime.wait(body.next())?
            && out.length + bytes.len() as u64 <= file.size
        {
            out.append(&bytes)?;
        }
        Ok(())
    }

    /// hf-hub writes `partial` from its start, in order, and renames it to a blob of the staging folder.
    fn over_xet(&self, file: &Listed, partial: &Path, reach: &dyn Fn(u64)) -> Result<()> {
        // hf-hub's first request here does not go through the HTTP client that it was given.
        ensure!(
            Proxies::from_environment()?.agree_with_reqwest(&self.client.endpoint),
            "the Xet client would take the proxy variables to mean another way to the Hub"
        );
        let has_begun = Arc::new(HasBegun::default());
        let request = self.repository.download_file().filename(&file.path).revision(&self.commit);
        // Nor has it a time limit. The transfer has Xet's own.
        let deadline = Instant::now() + environment::timeout();
        let result = self.client.runtime.wait_and(request.progress(has_begun.clone()).send(), || {
            reach(length_of(partial).unwrap_or(0));
            ensure!(has_begun.0.load(Relaxed) || Instant::now() < deadline, "the Hub does not answer");
            Ok(())
        })?;
        let renamed = fs::rename(partial.with_extension(""), partial).map_err(Error::from);
        renamed.map_err(|error| {
            result.err().map_or(error, |error| Error::new(self.client.scrubbed(error.to_string())))
        })
    }
}

/// Set by hf-hub's first report, which follows the Hub's first answer.
#[derive(Default)]
struct HasBegun(AtomicBool);

impl ProgressHandler for HasBegun {
    fn on_progress(&self, _: &ProgressEvent) {
        self.0.store(true, Relaxed);
    }
}

/// A file that grows, and the checksum of all that it holds.
struct Partial<'a> {
    path: &'a Path,
    file: File,
    length: u64,
    checksum: Checksum,
    reach: &'a dyn Fn(u64),
}

impl<'a> Partial<'a> {
    fn open(path: &'a Path, listed: &Listed, reach: &'a dyn Fn(u64)) -> Result<Self> {
        let is_too_long = length_of(path) > Some(listed.size);
        let file = File::options().read(true).write(true).create(true).truncate(is_too_long).open(path);
        let file = file.map_err(|error| cannot_write(path, error))?;
        let mut partial =
            Self { path, file, length: 0, checksum: Checksum::new(listed.hash, listed.size), reach };
        let mut buffer = vec![0; 1 << 20];
        while let read @ 1.. = partial.file.read(&mut buffer).context(path.display())? {
            check_cancelled()?;
            partial.count(&buffer[..read]);
        }
        Ok(partial)
    }

    fn count(&mut self, bytes: &[u8]) {
        self.checksum.update(bytes);
        self.length += bytes.len() as u64;
        (self.reach)(self.length);
    }

    fn append(&mut self, bytes: &[u8]) -> Result<()> {
        self.count(bytes);
        self.file.write_all(bytes).map_err(|error| cannot_write(self.path, error))
    }

    fn finish(self, hash: &str) -> Result<()> {
        self.checksum.check(hash).inspect_err(|_| drop(fs::remove_file(self.path)))?;
        self.file.sync_all().map_err(|error| cannot_write(self.path, error))
    }
}
