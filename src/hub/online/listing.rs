//! What a repository holds at one commit.

use rayon::prelude::*;
use serde::Deserialize;

use super::checksum::{Hash, SHA1_DIGITS, SHA256_DIGITS};
use super::client::{Client, Description, Page};
use super::retry::Failure;
use crate::error::{Error, Result, ensure};
use crate::format::files::check_inside;

const MOST_PAGES: usize = 200;

pub struct Listing {
    pub commit: String,
    pub files: Vec<Listed>,
}

#[derive(Clone)]
pub struct Listed {
    pub path: String,
    pub size: u64,
    /// The hash that names the content in the cache: SHA-256 for a large file, and else git's.
    pub blob: String,
    /// How `blob` follows from the content. None where the Hub does not tell.
    pub hash: Option<Hash>,
}

#[derive(Deserialize)]
struct Revision {
    sha: String,
    #[serde(default)]
    siblings: Vec<Sibling>,
}

#[derive(Deserialize)]
struct Sibling {
    rfilename: String,
}

#[derive(Deserialize)]
struct Entry {
    #[serde(rename = "type")]
    kind: String,
    path: String,
    #[serde(default)]
    size: u64,
    #[serde(default)]
    oid: String,
    lfs: Option<LargeFile>,
}

#[derive(Deserialize)]
struct LargeFile {
    #[serde(alias = "sha256")]
    oid: String,
}

/// Hashes become file names.
pub fn is_hash(text: &str) -> bool {
    (1..=128).contains(&text.len()) && text.bytes().all(|byte| byte.is_ascii_alphanumeric())
}

/// The commit that the client's revision names, and its files.
pub fn list(client: &Client) -> Result<Listing, Failure> {
    let Revision { sha: commit, siblings } =
        client.json(&client.api(&["revision", &client.id.revision]))?.content;
    if !is_hash(&commit) {
        return Err(Error::new("the Hub named no valid commit").into());
    }
    let entries = match tree(client, &commit) {
        // Some mirrors have no trees, and must be asked about each file.
        Err(Failure::Final(_)) if !siblings.is_empty() => {
            siblings.into_par_iter().map(|file| described(client, &commit, file.rfilename)).collect()
        }
        entries => entries,
    };
    let files = entries?.into_iter().filter(|entry| entry.kind == "file").map(|entry| listed(entry, &commit));
    Ok(Listing { files: files.collect::<Result<_>>()?, commit })
}

fn tree(client: &Client, commit: &str) -> Result<Vec<Entry>, Failure> {
    let mut all = Vec::new();
    let mut page = client.api(&["tree", commit]);
    page.set_query(Some("recursive=true&expand=false"));
    for _ in 0..MOST_PAGES {
        let Page::<Vec<Entry>> { content, next } = client.json(&page)?;
        all.extend(content);
        match next {
            Some(next) => page = next,
            None => return Ok(all),
        }
    }
    Err(Error::new(format!("the list of files passes the limit of {MOST_PAGES} pages")).into())
}

fn described(client: &Client, commit: &str, path: String) -> Result<Entry, Failure> {
    check_inside(&path)?;
    let Description { size, hash: oid, .. } = client.describe(&client.link(commit, &path))?;
    let lfs = (oid.len() == SHA256_DIGITS).then(|| LargeFile { oid: oid.clone() });
    Ok(Entry { kind: "file".into(), path, size, oid, lfs })
}

fn listed(Entry { path, size, oid, lfs, .. }: Entry, commit: &str) -> Result<Listed> {
    check_inside(&path)?;
    ensure!(path.split('/').all(|name| !["", "."].contains(&name)), "the Hub lists a file as {path:?}");
    let (blob, hash, digits) = match lfs {
        Some(large) => (large.oid, Hash::Sha256, SHA256_DIGITS),
        None => (oid, Hash::Git, SHA1_DIGITS),
    };
    let hash = (is_hash(&blob) && blob.len() == digits).then_some(hash);
    // A gated repository shows its hashes as asterisks.
    let stand_in = || blake3::hash(format!("{commit}/{path}").as_bytes()).to_string();
    let blob = if is_hash(&blob) { blob } else { stand_in() };
    Ok(Listed { path, size, blob, hash })
}
