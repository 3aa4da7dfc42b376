//! Builds every mapping file into the binary, so that a new family needs no Rust.

use std::path::PathBuf;
use std::{env, fs, io};

/// The families, and what they share. `include` takes a file's name alone, wherever it lies.
const FOLDERS: [&str; 3] = ["mappings", "mappings/diffusion", "mappings/blocks"];

fn main() -> io::Result<()> {
    println!("cargo::rerun-if-changed=mappings");
    let mut entries = Vec::new();
    for folder in FOLDERS {
        for entry in fs::read_dir(folder)? {
            let file = entry?.file_name().to_string_lossy().into_owned();
            if let Some(name) = file.strip_suffix(".zoo") {
                let path = format!("/{folder}/{file}");
                entries.push(format!(
                    "({name:?}, include_str!(concat!(env!(\"CARGO_MANIFEST_DIR\"), {path:?})))"
                ));
            }
        }
    }
    entries.sort();
    let out = PathBuf::from(env::var_os("OUT_DIR").ok_or(io::ErrorKind::NotFound)?);
    fs::write(out.join("mappings.rs"), format!("&[{}]", entries.join(",\n")))
}
