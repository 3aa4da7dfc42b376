//! Tells by its path what a file in a model's folder is.
//!
//! A file *travels* into every output unless it is of a kind that is *left* behind, and then the user
//! hears of it. Only *clutter*, which git and caches make again by themselves, goes unmentioned.

use super::CONFIG;
use crate::engine::is_work_folder;
use crate::format::file_names::Names;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    /// The tokenizer, custom code, the model card and the like.
    Side,
    /// Weights that are not the model's own and no copy of them, such as `2_Dense/model.safetensors`.
    OtherWeights,
    Left(Reason),
    Clutter,
}

/// Why a file is left behind.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Reason {
    /// It would hold the old values beside the new ones.
    CopyOfWeights,
    TrainingState,
    Private,
    Leftover,
    NoFile,
    HalfAnAdapter,
    /// It could not keep its name beside the output's own shards.
    UnlistedShard,
}

impl Reason {
    pub fn describe(self) -> &'static str {
        match self {
            Self::CopyOfWeights => "other copies of the model's weights",
            Self::TrainingState => "a training run's saves, state and logs",
            Self::Private => "hidden files, and those that may hold secrets",
            Self::Leftover => "backups and unfinished downloads",
            Self::NoFile => "broken links, and what is no regular file",
            Self::UnlistedShard => "shards that no index lists, whose tensors the model lacks",
            Self::HalfAnAdapter => "the files of an adapter that cannot be loaded",
        }
    }
}

// These are held against names in lower case.

static CLUTTER: Names = Names::new(
    r"\.(git|cache|huggingface|locks|ipynb_checkpoints|mypy_cache|ruff_cache|pytest_cache|ds_store|weight_sync)
    | __pycache__ | lost\+found",
);
/// The hidden names that repositories on the Hub have on purpose.
static PUBLISHED: Names = Names::new(r"\.(gitattributes|gitignore|eval_results)");
static PRIVATE: Names = Names::new(
    r"\..* | .*\.(env|pem|key|p12|pfx|keytab) | id_(rsa|dsa|ecdsa|ed25519)(\.pub)? | kaggle\.json | rclone\.conf
    | (token|stored_tokens|(hf|huggingface|access|auth|api|wandb|github)[-_]?(token|key))(\.txt|\.json)?
    | (.*[-_.])?(secrets?|credentials?|service[-_]account)(\.(txt|json|ya?ml|toml|ini|cfg|sh))?",
);
/// Downloaders add an ending to a file of weights until it is whole: `model.safetensors.4fA9c2`.
static LEFTOVER: Names = Names::new(
    r".*\.(bak\d*|backup|old|orig|rej|save|swp|swo|tmp|temp) | .*\.bak[-_.].* | .*~ | \#.*\#
    | .*\.(part\d*|partial|incomplete|crdownload|download|filepart|aria2|lock) | .*\.gstmp
    | .*\.(safetensors|bin)\.[0-9a-z]+ | .*\.json\.\d+",
);
static RUN_FOLDERS: Names = Names::new(
    r"(global_step_?|iter_|mp_rank_|step-)\d.* | (tmp-)?checkpoint-.* | last-checkpoint
    | wandb | swanlog | mlruns | lightning_logs
    | optimizer_state | master_weight",
);
/// `latest` is DeepSpeed's tracker, as the `.txt` files are Megatron's.
static RUN_FILES: Names = Names::new(
    r"latest | latest_.*\.(txt|pt) | events\.out\.tfevents\..* | .*\.pdopt
    | (optimizer|scheduler|scaler|sampler|rng_state|random_states|training_args|train_state|common)
      ([-_.].*)? \.(pt|pth|bin|pkl|safetensors) | .*optim_states\.pt
    | (optim|extra_state)_world_size_.*\.pt",
);

/// Formats that hold a whole model, whatever the file is called. `0_0.safetensors` is Paddle's.
static WHOLE_MODEL: Names =
    Names::new(r".*\.(gguf|ggml|llamafile|nemo|distcp|metadata) | \d+_\d+\.safetensors");
static TORCH_WEIGHTS: Names = Names::new(r".*\.(safetensors|bin|pt|pth|ckpt)");
static FOREIGN_WEIGHTS: Names =
    Names::new(r".*\.(h5|msgpack|onnx|onnx_data|onnx\.data|ot|tflite|mlmodel|pdparams)");
/// What the tools call a model's weights, in any precision and shard: `model.fp16-00001-of-00002.safetensors`.
static USUAL_WEIGHTS: Names = Names::new(
    r"(model|pytorch_model(_fsdp)?|openvino_model) (\.(b?fp?\d+|int\d+|ema|non_ema))? (-\d+-of-\d+)? \.[a-z]+
    | (consolidated[-.]|ggml-|model_world_size_).*",
);
/// Where repositories keep the model for other runtimes.
static OTHER_FORMATS: Names = Names::new(r"original|onnx|openvino|coreml|metal|gguf|tflite");

/// The kind of a folder whose contents do not travel.
pub fn of_folder(name: &str) -> Option<Kind> {
    let name = name.to_lowercase();
    of_any_name(&name).or(RUN_FOLDERS.is_match(&name).then_some(Kind::Left(Reason::TrainingState)))
}

/// The kinds that files and folders share. In a submodule, `.git` is a file.
fn of_any_name(name: &str) -> Option<Kind> {
    Some(match name {
        _ if CLUTTER.is_match(name) || is_work_folder(name) => Kind::Clutter,
        _ if PUBLISHED.is_match(name) => return None,
        _ if PRIVATE.is_match(name) => Kind::Left(Reason::Private),
        _ if LEFTOVER.is_match(name) => Kind::Left(Reason::Leftover),
        _ => return None,
    })
}

/// The kind of the file at a path within a model's folder. The model's own weights count as a copy.
pub fn of_file(path: &str) -> Kind {
    let lower = path.to_lowercase();
    let (folders, name) = lower.rsplit_once('/').unwrap_or(("", &lower));
    // An index shares the fate of the weights that it lists.
    let name = name.strip_suffix(".index.json").unwrap_or(name);
    let in_other_format = folders.split('/').any(|folder| OTHER_FORMATS.is_match(folder));
    let is_copy = |by_name: bool| in_other_format || (folders.is_empty() && by_name);
    let weights = |is_copy| if is_copy { Kind::Left(Reason::CopyOfWeights) } else { Kind::OtherWeights };
    if let Some(kind) = folders.split('/').find_map(of_folder) {
        return kind;
    }
    match of_any_name(name) {
        _ if path == CONFIG => Kind::Clutter,
        _ if WHOLE_MODEL.is_match(name) => weights(true),
        Some(kind) => kind,
        None if RUN_FILES.is_match(name) => Kind::Left(Reason::TrainingState),
        None if name.ends_with(".bin") && name.contains("token") => Kind::Side,
        None if TORCH_WEIGHTS.is_match(name) => weights(is_copy(USUAL_WEIGHTS.is_match(name))),
        None if FOREIGN_WEIGHTS.is_match(name) => weights(is_copy(name.contains("model"))),
        None => Kind::Side,
    }
}

/// Whether a file is copied as it is.
pub fn is_side_file(path: &str) -> bool {
    matches!(of_file(path), Kind::Side | Kind::OtherWeights)
}

/// Whether a file holds weights that are neither the model's own nor a copy of them.
pub fn is_other_weights(path: &str) -> bool {
    of_file(path) == Kind::OtherWeights
}

/// Whether diffusers gives this name to a model's weights or their index, in any variant and shard.
pub fn is_diffusers_weights(name: &str) -> bool {
    static WEIGHTS: Names =
        Names::new(r"diffusion_pytorch_model[^/]*\.(safetensors|bin)(\.index[^/]*\.json)?");
    WEIGHTS.is_match(name)
}

pub fn is_shard(path: &str) -> bool {
    static SHARD: Names = Names::new(r"model-\d+-of-\d+\.safetensors");
    SHARD.is_match(path)
}

/// Whether a loader may need a file, so that a model without it is damaged.
pub fn is_needed(path: &str) -> bool {
    static AT_THE_TOP: Names =
        Names::new(r"[^/]*(token|vocab|merges|config|template|\.model|\.py)[^/]*|modules\.json");
    static IN_A_MODULE: Names = Names::new(r".*/(config\.json|(pytorch_)?model[^/]*\.(safetensors|bin))");
    is_side_file(path) && (AT_THE_TOP.is_match(path) || IN_A_MODULE.is_match(path))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_kind_is_told_by_its_path() {
        let side = "tokenizer.model .gitattributes 1_Pooling/config.json original/params.json tokenizer.bin \
                    checkpoint-500.md tokenizer_config.json added_tokens.json LICENSE trainer_state.json";
        let other = "2_Dense/model.safetensors 2_Dense/pytorch_model.bin mtp.safetensors mm_projector.bin \
                     colbert_linear.pt model.mtp.safetensors codec/model.safetensors.index.json speaker.onnx";
        let copies = "pytorch_model-00001-of-00002.bin pytorch_model.bin.index.json onnx/decoder.onnx \
                      original/consolidated.00.pth Llama.Q4.GGUF model.fp16.safetensors tf_model.h5 0.metadata \
                      consolidated.safetensors model.safetensors.index.json";
        let state = "checkpoint-500/config.json wandb/debug.log optimizer.pt rng_state_3.pth optim_world_size_2_rank_0.pt training_args.bin \
                     latest latest_checkpointed_iteration.txt runs/a/events.out.tfevents.1.host";
        let private = ".env .env.local prod.env .ssh/id_rsa a/.netrc hf_token.txt token gcp-credentials.json";
        let leftover = "config.json.bak tokenizer.json~ model.safetensors.part model.safetensors.4fA9c2 \
                        a.old/config.json tokenizer.json.1";
        for (paths, kind) in [
            (side, Kind::Side),
            (other, Kind::OtherWeights),
            (copies, Kind::Left(Reason::CopyOfWeights)),
            (state, Kind::Left(Reason::TrainingState)),
            (private, Kind::Left(Reason::Private)),
            (leftover, Kind::Left(Reason::Leftover)),
            (".git .git/HEAD .cache/huggingface/x.lock a/__pycache__/b.pyc", Kind::Clutter),
        ] {
            paths.split(' ').for_each(|path| assert_eq!(of_file(path), kind, "{path}"));
        }
    }
}
