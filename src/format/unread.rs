//! Formats that zoo knows of and does not read, so that an error can name them.

use std::path::Path;

use crate::error::{Result, bail};

/// The ending of a name, what a file of that name is part of, and the way out.
const KNOWN: [(&str, &str, &str); 10] = [
    (".gguf", "a GGUF model", "give the Hugging Face model that it was made from"),
    (".nemo", "a NeMo 1 archive", "export it with NeMo"),
    (".onnx", "an ONNX model", "give the Hugging Face model that it was made from"),
    (".pdparams", "a Paddle model from before FlexCheckpoint", "save it again with PaddleFormers"),
    ("flax_model.msgpack", "a Flax model", CONVERT),
    ("tf_model.h5", "a TensorFlow model", CONVERT),
    ("_CHECKPOINT_METADATA", "an Orbax checkpoint", "export it with its trainer"),
    ("consolidated.00.pth", "a model in Meta's own format", CONVERT),
    ("pytorch_model_fsdp.bin", "Accelerate's full FSDP state dict", "rename the file to pytorch_model.bin"),
    (".ckpt", "a Lightning checkpoint", "load it in its trainer, and save the model for Hugging Face"),
];
const CONVERT: &str = "convert it with transformers";

/// Fails if one of the names at `path` is of such a format.
pub fn refuse(path: &Path, names: &[String]) -> Result<()> {
    for (ending, what, way_out) in KNOWN {
        if let Some(name) = names.iter().find(|name| name.ends_with(ending)) {
            bail!("{} holds {what} ({name}), which zoo does not read", path.display(); "{way_out}");
        }
    }
    Ok(())
}
