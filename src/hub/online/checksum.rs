//! Checks a file's content against the hash that the Hub lists for it.

use aws_lc_rs::digest::{Context as Digest, SHA1_FOR_LEGACY_USE_ONLY as SHA1, SHA256};

use crate::error::{Result, ensure};

pub const SHA1_DIGITS: usize = 40;
pub const SHA256_DIGITS: usize = 64;

#[derive(Clone, Copy, PartialEq)]
pub enum Hash {
    /// Of a file in LFS or Xet.
    Sha256,
    /// Of a file in git itself: the SHA-1 of `blob 5\0hello`. The SHA-1 of `hello` passes too, as a
    /// mirror's ETag may be that.
    Git,
}

pub struct Checksum {
    name: &'static str,
    digests: Vec<Digest>,
}

impl Checksum {
    /// Without a hash, any content passes.
    pub fn new(hash: Option<Hash>, size: u64) -> Self {
        match hash {
            None => Self { name: "", digests: Vec::new() },
            Some(Hash::Sha256) => Self { name: "SHA-256", digests: vec![Digest::new(&SHA256)] },
            Some(Hash::Git) => {
                let mut git = Digest::new(&SHA1);
                git.update(format!("blob {size}\0").as_bytes());
                Self { name: "git hash", digests: vec![git, Digest::new(&SHA1)] }
            }
        }
    }

    pub fn update(&mut self, bytes: &[u8]) {
        self.digests.iter_mut().for_each(|digest| digest.update(bytes));
    }

    pub fn check(self, listed: &str) -> Result<()> {
        let hex =
            |digest: Digest| digest.finish().as_ref().iter().map(|byte| format!("{byte:02x}")).collect();
        let found: Vec<String> = self.digests.into_iter().map(hex).collect();
        ensure!(
            found.is_empty() || found.iter().any(|hash| hash.eq_ignore_ascii_case(listed)),
            "the download is corrupt: its {} is {}, not {listed}", self.name, found[0]; "run the same command again"
        );
        Ok(())
    }
}
