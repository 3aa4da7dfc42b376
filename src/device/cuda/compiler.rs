//! Turns the sources in `kernels/` into machine code with NVRTC, and keeps the result on disk.

#![allow(unsafe_code)]

use std::ffi::{CString, c_char};
use std::path::{Path, PathBuf};
use std::{env, fs};

use cudarc::nvrtc::result::{self as nvrtc, NvrtcError};
use cudarc::nvrtc::sys;

use super::libraries::NVRTC;
use crate::error::{Error, Result, bail, ensure};

/// Definitions for the preprocessor, such as `("KEY_SIZE", 128)`.
pub type Macros = Vec<(&'static str, usize)>;

/// A file of `kernels/`, built into the binary. No other text reaches the GPU.
#[derive(Clone, Copy)]
pub struct KernelFile {
    pub name: &'static str,
    text: &'static str,
}

macro_rules! source {
    ($name:literal) => {
        KernelFile {
            name: $name,
            text: include_str!(concat!(env!("CARGO_MANIFEST_DIR"), "/kernels/", $name)),
        }
    };
}

const HEADERS: [KernelFile; 3] = [source!("matrix.cuh"), source!("ptx.cuh"), source!("tiles.cuh")];

impl KernelFile {
    pub const ATTENTION: Self = source!("attention.cu");
    pub const COMPRESSED: Self = source!("compressed.cu");
    pub const DELTA_RULE: Self = source!("delta_rule.cu");
    pub const ELEMENTS: Self = source!("elements.cu");
    pub const EXPERTS: Self = source!("experts.cu");
    pub const HEADS: Self = source!("heads.cu");
    pub const QUANTIZE: Self = source!("quantize.cu");
    pub const ROUTER: Self = source!("router.cu");
    pub const ROWS: Self = source!("rows.cu");
    pub const SCORES: Self = source!("scores.cu");
    pub const STATE_SPACE: Self = source!("state_space.cu");
    pub const STREAMS: Self = source!("streams.cu");

    pub fn text(self) -> &'static str {
        self.text
    }

    #[cfg(test)]
    pub fn altered(self, from: &str, to: &str) -> Self {
        Self { name: "altered.cu", text: self.text.replace(from, to).leak() }
    }
}

impl From<NvrtcError> for Error {
    fn from(error: NvrtcError) -> Self {
        Self::new(format!("NVRTC: {:?}", error.0))
    }
}

/// The library, which can be loaded before the GPU is known.
pub struct Nvrtc {
    version: (i32, i32),
    architectures: Vec<i32>,
}

impl Nvrtc {
    pub fn load(driver_release: i32) -> Result<Self> {
        NVRTC.load(driver_release)?;
        let (mut version, mut count) = ((0, 0), 0);
        // SAFETY: the pointers are to locals, and the list has the length that NVRTC asks for.
        let architectures = unsafe {
            sys::nvrtcVersion(&raw mut version.0, &raw mut version.1).result()?;
            sys::nvrtcGetNumSupportedArchs(&raw mut count).result()?;
            let mut known = vec![0; count as usize];
            sys::nvrtcGetSupportedArchs(known.as_mut_ptr()).result()?;
            known
        };
        ensure!(
            version.0 <= driver_release,
            "NVRTC {} is newer than the driver, which runs CUDA {driver_release}", version.0;
            "put the libraries of CUDA {driver_release} first on LD_LIBRARY_PATH, or update the driver"
        );
        Ok(Self { version, architectures })
    }
}

pub struct Compiler {
    version: (i32, i32),
    /// The newest architecture that both NVRTC and the GPU know.
    pub architecture: i32,
    /// Whether that is the GPU's own. If not, the driver finishes the job from PTX.
    native: bool,
    cache: Option<PathBuf>,
}

impl Compiler {
    pub fn new(Nvrtc { version, architectures }: Nvrtc, capability: i32) -> Result<Self> {
        let Some(architecture) = architectures.into_iter().filter(|&known| known <= capability).max() else {
            bail!(
                "NVRTC {}.{} cannot compile for a GPU as old as sm_{capability}", version.0, version.1;
                "install CUDA 12's"
            );
        };
        let named = env::var_os("XDG_CACHE_HOME").map(PathBuf::from).filter(|path| path.is_absolute());
        let cache =
            named.or_else(|| Some(env::home_dir()?.join(".cache"))).map(|root| root.join("zoo/kernels"));
        Ok(Self { version, architecture, native: architecture == capability, cache })
    }

    /// The code of a source under some macro definitions. The cache only ever saves time.
    pub fn image(&self, source: KernelFile, macros: &[(&str, usize)]) -> Result<Vec<u8>> {
        let target = format!("-arch={}_{}", if self.native { "sm" } else { "compute" }, self.architecture);
        // With no contraction, arithmetic is what the source says, and the same in any two kernels.
        let mut options = vec![target, "-fmad=false".into(), "-std=c++17".into(), "-default-device".into()];
        options.extend(macros.iter().map(|(name, value)| format!("-D{name}={value}")));
        let recipe =
            format!("{:?}", (self.version, &options, source.text, HEADERS.map(|header| header.text)));
        let file = self.cache.as_ref().map(|cache| cache.join(blake3::hash(recipe.as_bytes()).to_string()));
        if let Some(image) = file.as_deref().and_then(read_cached) {
            return Ok(image);
        }
        let image = self.compile(source, &options).map_err(|error| error.context(source.name))?;
        if let Some(file) = file {
            let _ = write_cached(&file, &image);
        }
        Ok(image)
    }

    fn compile(&self, source: KernelFile, options: &[String]) -> Result<Vec<u8>> {
        let c_strings = |texts: [&str; 3]| texts.map(|text| CString::new(text).unwrap_or_default());
        let texts = c_strings(HEADERS.map(|header| header.text));
        let names = c_strings(HEADERS.map(|header| header.name));
        let pointers = |strings: &[CString; 3]| strings.each_ref().map(|string| string.as_ptr());
        let (text, name) = (CString::new(source.text), CString::new(source.name));
        let (text, name) = (text.map_err(Error::new)?, name.map_err(Error::new)?);
        let mut program = std::ptr::null_mut();
        // SAFETY: the strings outlive the program, which is destroyed once, after its last use.
        unsafe {
            let (texts, names) = (pointers(&texts), pointers(&names));
            let (text, name) = (text.as_ptr(), name.as_ptr());
            sys::nvrtcCreateProgram(&raw mut program, text, name, 3, texts.as_ptr(), names.as_ptr())
                .result()?;
            let image = match nvrtc::compile_program(program, options) {
                Ok(()) if self.native => machine_code(program),
                Ok(()) => nvrtc::get_ptx(program).map(bytemuck::cast_vec).map_err(Error::from),
                Err(error) => {
                    let log: Vec<u8> =
                        bytemuck::cast_vec(nvrtc::get_program_log(program).unwrap_or_default());
                    let log = String::from_utf8_lossy(&log);
                    Err(Error::new(format!("{}: {}", Error::from(error), log.trim_end_matches(['\0', '\n']))))
                }
            };
            nvrtc::destroy_program(program)?;
            image
        }
    }
}

/// # Safety
/// `program` must be live and compiled.
unsafe fn machine_code(program: sys::nvrtcProgram) -> Result<Vec<u8>> {
    let mut size = 0;
    // SAFETY: the buffer has the size that NVRTC asks for.
    unsafe {
        sys::nvrtcGetCUBINSize(program, &raw mut size).result()?;
        let mut image = vec![0u8; size];
        sys::nvrtcGetCUBIN(program, image.as_mut_ptr().cast::<c_char>()).result()?;
        Ok(image)
    }
}

/// An entry is its image's hash and then the image, so a torn or damaged one is never loaded.
fn read_cached(file: &Path) -> Option<Vec<u8>> {
    let bytes = fs::read(file).ok()?;
    let (hash, image) = bytes.split_first_chunk()?;
    (blake3::hash(image) == *hash).then(|| image.to_vec())
}

fn write_cached(file: &Path, image: &[u8]) -> std::io::Result<()> {
    file.parent().map(fs::create_dir_all).transpose()?;
    fs::write(file, [blake3::hash(image).as_bytes(), image].concat())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_damaged_cache_entry_is_not_loaded() {
        let folder = tempfile::tempdir().unwrap();
        let file = folder.path().join("new/entry");
        write_cached(&file, b"machine code").unwrap();
        assert_eq!(read_cached(&file).unwrap(), b"machine code");
        let whole = fs::read(&file).unwrap();
        for len in [0, 31, whole.len() - 1] {
            fs::write(&file, &whole[..len]).unwrap();
            assert_eq!(read_cached(&file), None);
        }
    }
}
