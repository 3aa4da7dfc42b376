//! Finds NVIDIA's libraries before cudarc looks for them, since it panics when one is missing.

#![allow(unsafe_code)]

use std::env;
use std::ffi::OsStr;
use std::path::{Path, PathBuf};

use libloading::Library;

use crate::error::{Result, bail};

/// The CUDA releases whose libraries are looked for outside the loader's path, newest first.
const RELEASES: [i32; 2] = [13, 12];

/// One of the toolkit's libraries.
pub struct Needed {
    title: &'static str,
    name: &'static str,
    /// The start of the file name of a library beside it, which it loads by name.
    companion: &'static str,
    /// A function that releases too old for zoo lack.
    probe: &'static str,
    package: &'static str,
}

pub const NVRTC: Needed = Needed {
    title: "NVRTC",
    name: "nvrtc",
    companion: "libnvrtc-builtins.so.",
    probe: "nvrtcGetSupportedArchs",
    package: "nvidia-cuda-nvrtc",
};

pub const CUBLAS: Needed = Needed {
    title: "cuBLAS",
    name: "cublas",
    companion: "libcublasLt.so.",
    probe: "cublasSetWorkspace_v2",
    package: "nvidia-cublas",
};

/// Loads a library for the life of the process. The loader then finds it by its bare name.
fn keep(file: impl AsRef<OsStr>) -> Option<&'static Library> {
    // SAFETY: only NVIDIA's libraries are named, and their initializers have no preconditions.
    unsafe { Library::new(file.as_ref()) }.ok().map(|library| &*Box::leak(Box::new(library)))
}

/// The library that cudarc will take.
fn on_loader_path(name: &str) -> Option<&'static Library> {
    cudarc::get_lib_name_candidates(name).into_iter().find_map(keep)
}

pub fn load_driver() -> Result<()> {
    if on_loader_path("cuda").is_none() {
        bail!("no NVIDIA driver is installed (libcuda.so.1 was not found)");
    }
    Ok(())
}

impl Needed {
    /// Loads the library from the loader's path, or else in a release that the driver can run.
    pub fn load(&self, driver_release: i32) -> Result<()> {
        let usable = RELEASES.into_iter().filter(|&release| release <= driver_release);
        let library = on_loader_path(self.name).or_else(|| {
            let folders: Vec<PathBuf> = prefixes().iter().flat_map(|prefix| folders(prefix)).collect();
            usable.into_iter().find_map(|release| folders.iter().find_map(|at| self.load_from(at, release)))
        });
        // SAFETY: the function is only looked up.
        if library.is_none_or(|library| unsafe { library.get::<*const ()>(self.probe) }.is_err()) {
            let suffix = if driver_release == 12 { "-cu12" } else { "" };
            bail!(
                "{} of CUDA 12 or 13 was not found", self.title;
                "install the CUDA toolkit or `pip install {}{suffix}`, or add its folder to LD_LIBRARY_PATH",
                self.package
            );
        }
        Ok(())
    }

    fn load_from(&self, folder: &Path, release: i32) -> Option<&'static Library> {
        let file = folder.join(format!("lib{}.so.{release}", self.name));
        if !file.exists() {
            return None;
        }
        children(folder, &format!("{}{release}", self.companion)).into_iter().find_map(keep);
        keep(file)
    }
}

/// Where a toolkit or a Python environment may be installed, the most specific first.
fn prefixes() -> Vec<PathBuf> {
    let named = ["CUDA_HOME", "CUDA_PATH", "VIRTUAL_ENV", "CONDA_PREFIX"].into_iter().filter_map(env::var_os);
    // A virtual environment's Python is a link, which only the first argument shows.
    let programs = env::args_os().take(1).map(PathBuf::from).chain(env::current_exe());
    let own = programs.filter_map(|program| Some(program.parent()?.to_owned()));
    let path = env::var_os("PATH").unwrap_or_default();
    let above_programs = own.chain(env::split_paths(&path)).filter_map(|bin| Some(bin.parent()?.to_owned()));
    let usual = env::home_dir().map(|home| home.join(".local")).into_iter().chain(["/usr/local/cuda".into()]);
    // A relative entry would load code from whatever folder zoo is run in.
    named.map(PathBuf::from).chain(above_programs).chain(usual).filter(|path| path.is_absolute()).collect()
}

/// The library folders of a prefix: its own, and those of pip's `nvidia` packages.
fn folders(prefix: &Path) -> Vec<PathBuf> {
    let mut folders = vec![prefix.join("lib64"), prefix.join("lib")];
    for python in children(&prefix.join("lib"), "python3") {
        for packages in ["site-packages", "dist-packages"] {
            let nvidia = children(&python.join(packages).join("nvidia"), "cu");
            folders.extend(nvidia.into_iter().map(|package| package.join("lib")));
        }
    }
    folders
}

fn children(folder: &Path, start: &str) -> Vec<PathBuf> {
    let entries = folder.read_dir().into_iter().flatten().flatten();
    let named = entries.filter(|entry| entry.file_name().to_string_lossy().starts_with(start));
    let mut paths: Vec<PathBuf> = named.map(|entry| entry.path()).collect();
    paths.sort();
    paths
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pip_folders_of_both_releases_are_searched() {
        let prefix = tempfile::tempdir().unwrap();
        let nvidia = prefix.path().join("lib/python3.12/site-packages/nvidia");
        let wanted = ["cu13", "cublas", "cuda_nvrtc"].map(|package| nvidia.join(package).join("lib"));
        wanted.iter().for_each(|folder| std::fs::create_dir_all(folder).unwrap());
        assert_eq!(folders(prefix.path())[2..], wanted);
    }

    #[test]
    fn a_missing_library_is_an_error_that_names_its_package() {
        let error = Needed { name: "absent", ..CUBLAS }.load(12).unwrap_err();
        assert!(error.way_out().unwrap().contains("pip install nvidia-cublas-cu12"));
    }
}
