//! What messages call the options of a job.
//!
//! A hint such as "replace its model with {FORCE}" reads `--force` on the command line, `force=` in Python
//! and `Target::force` in the library. No other code outside `cli` spells a flag.

use std::fmt;
use std::sync::atomic::{AtomicU8, Ordering::Relaxed};

use regex::{Captures, Regex};

#[derive(Clone, Copy)]
pub enum Spelling {
    Fields,
    Flags,
    /// Python's keywords are named after the flags.
    Keywords,
}

/// Which of them a program is does not change from job to job.
static SPELLING: AtomicU8 = AtomicU8::new(Spelling::Fields as u8);

pub fn spell_as(spelling: Spelling) {
    SPELLING.store(spelling as u8, Relaxed);
}

/// Its spelling on the command line, and in the library.
#[derive(Clone, Copy)]
pub struct OptionName(&'static str, &'static str);

impl fmt::Display for OptionName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match SPELLING.load(Relaxed) {
            spelling if spelling == Spelling::Flags as u8 => f.write_str(self.0),
            spelling if spelling == Spelling::Keywords as u8 => {
                let flag = Regex::new("--([a-z][a-z0-9-]*)").map_err(|_| fmt::Error)?;
                f.write_str(&flag.replace_all(self.0, |found: &Captures| found[1].replace('-', "_") + "="))
            }
            _ => f.write_str(self.1),
        }
    }
}

// Reading
pub const ORIGIN: OptionName = OptionName("--origin", "`Source::origin`");
pub const MAPPING: OptionName = OptionName("--mapping", "`Source::mappings`");
pub const MAPPING_FILE: OptionName = OptionName("--mapping FILE", "a file in `Source::mappings`");
pub const VOCAB_SIZE: OptionName = OptionName("--vocab-size", "`Source::vocab_size`");
pub const ACCEPT: OptionName = OptionName("--accept", "`Source::accept`");
pub const SOURCE_TRAINER: OptionName = OptionName("--source-trainer", "`Source::trainer`");
pub const GLU_ROWS: OptionName = OptionName("--glu-rows", "`Source::glu_rows`");
#[cfg(feature = "hub")]
pub const STREAM: OptionName = OptionName("--stream", "`Source::stream`");

// Steps
pub const MASTER_WEIGHTS: OptionName = OptionName("--master-weights", "`Step::MasterWeights`");
pub const OPTIMIZER: OptionName = OptionName("--optimizer", "`Step::KeepOptimizer`");
pub const ADD_MISSING: OptionName = OptionName("--add-missing", "`Step::AddMissing`");
pub const GRAFT_MTP: OptionName = OptionName("--mtp DONOR", "`Step::GraftMtp`");
pub const ADAPTER: OptionName = OptionName("--lora", "`Step::Adapt`");
pub const MERGE_LORA: OptionName = OptionName("`zoo merge lora` or --lora", "`Step::Adapt`");
pub const DTYPE: OptionName = OptionName("--dtype", "`Step::Cast`");

pub const ALLOW: OptionName = OptionName("--allow", "the recipe's `allow`");
pub const DELTA_VERSION: OptionName = OptionName("--version", "the version");

// Quantizing
pub const MXFP4: OptionName = OptionName("--mxfp4", "MXFP4");
pub const NOT_ONLY_EXPERTS: OptionName = OptionName(
    "--experts-only, --mxfp4, --qat and slime's options all choose them alone; try `zoo quantize SRC DST --int4`",
    "switch `Quantize::experts_only` off, and choose another format than MXFP4",
);
pub const IGNORE: OptionName = OptionName("--ignore", "`Quantize::ignore`");
pub const REQUANTIZE: OptionName = OptionName("--requantize", "`Quantize::requantize`");
pub const METHOD: OptionName = OptionName("--method", "the method");
pub const GPTQ: OptionName = OptionName("--method gptq", "GPTQ");
pub const GROUP_SIZE: OptionName = OptionName("--group-size", "group");
pub const ASYMMETRIC: OptionName = OptionName("--asymmetric", "`Int4Options::asymmetric`");
pub const CALIBRATION: OptionName = OptionName("--calibration", "`Quantize::calibration`");
pub const KV_CACHE: OptionName = OptionName("--kv-cache", "`Quantize::kv_cache`");
pub const NO_INPUT_SCALES: OptionName = OptionName("--no-input-scales", "`Quantize::no_input_scales`");
pub const LIKE: OptionName = OptionName("--like", "`NumberFormat::Like`");
pub const CONTAINER: OptionName = OptionName("--container", "`Fp8Options::container`");
pub const STRATEGY: OptionName = OptionName("--strategy", "the strategy");

// Writing
pub const ADAPTER_ONLY: OptionName = OptionName("--adapter-only", "`Target::adapter_only`");
pub const FORCE: OptionName = OptionName("--force", "`Target::force`");
pub const PART: OptionName = OptionName("--part", "`part`");
#[cfg(feature = "hub")]
pub const DRY_RUN: OptionName = OptionName("--dry-run", "a dry run");
pub const TRAINER: OptionName = OptionName("--trainer", "`trainer`");
pub const LAYER_KEYS: OptionName = OptionName("--layer-keys", "`Sharding::layer_keys`");
pub const NO_MTP: OptionName = OptionName("--no-mtp", "`Sharding::no_mtp`");
pub const VISION: OptionName = OptionName("--vision", "`vision: Some(true)`");
pub const TEXT_ONLY: OptionName = OptionName("--text-only", "`vision: Some(false)`");
pub const TP: OptionName = OptionName("--tp", "`Sharding::tp`");
pub const PP: OptionName = OptionName("--pp", "`Sharding::pp`");
pub const EP: OptionName = OptionName("--ep", "`Sharding::ep`");
pub const ETP: OptionName = OptionName("--etp", "`Sharding::etp`");
pub const FIRST_STAGE: OptionName =
    OptionName("--decoder-first-pipeline-num-layers", "`Sharding::first_stage_layers`");
pub const LAST_STAGE: OptionName =
    OptionName("--decoder-last-pipeline-num-layers", "`Sharding::last_stage_layers`");
pub const VOCAB_MULTIPLE: OptionName =
    OptionName("--make-vocab-size-divisible-by", "`Sharding::vocab_multiple`");
pub const MEGATRON_FLAGS: OptionName = OptionName("the flags after `--`", "`Sharding::flags`");
pub const FLEET: OptionName = OptionName("--fleet", "`fleet`");

// Checking
pub const INPUTS: OptionName = OptionName("--inputs", "named tensors");
pub const WEIGHTS_ONLY: OptionName = OptionName("--weights-only", "`Verify::weights_only`");
pub const VERIFY_WEIGHTS: OptionName = OptionName("`zoo verify --weights-only`", "`Verify::weights_only`");
pub const STRICT: OptionName = OptionName("--strict", "`Verify::strict`");
pub const SEED: OptionName = OptionName("--seed", "`Verify::seed`");
pub const SEQ_LEN: OptionName = OptionName("--seq-len", "`Verify::seq_len`");
pub const TOLERANCE: OptionName = OptionName("--tolerance", "`Verify::tolerance`");
pub const SERVER: OptionName = OptionName("--server", "`Verify::server`");
pub const SERVER_MODEL: OptionName = OptionName("--server-model", "`Verify::server_model`");
pub const SERVER_TIMEOUT: OptionName = OptionName("--server-timeout", "`Verify::server_timeout`");
pub const LOGITS: OptionName = OptionName("--logits", "`Digest::logits`");
pub const STORED: OptionName = OptionName("--stored", "`Digest::stored`");
pub const JOIN: OptionName = OptionName("--join", "`DigestList::join`");
pub const DEVICE: OptionName = OptionName("--device", "the device");
pub const PRECISION: OptionName = OptionName("--precision", "`precision`");
