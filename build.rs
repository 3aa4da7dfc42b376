//! Builds every file of `mappings/` into the binary, so that a new family needs no Rust.

use std::path::PathBuf;
use std::{env, fs, io};

fn main() -> io::Result<()> {
    println!("cargo::rerun-if-changed=mappings");
    let mut entries = Vec::new();
    for entry in fs::read_dir("mappings")? {
        let file = entry?.file_name().to_string_lossy().into_owned();
        if let Some(name) = file.strip_suffix(".zoo") {
            let path = format!("/mappings/{file}");
            entries
                .push(format!("({name:?}, include_str!(concat!(env!(\"CARGO_MANIFEST_DIR\"), {path:?})))"));
        }
    }
    entries.sort();
    let out = PathBuf::from(env::var_os("OUT_DIR").ok_or(io::ErrorKind::NotFound)?);
    fs::write(out.join("mappings.rs"), format!("&[{}]", entries.join(",\n")))
}
