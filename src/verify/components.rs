//! Checks the other components of a diffusion pipeline: its text encoder, its VAE and so on.

use super::report::Report;
use crate::checkpoint::{Checkpoint, Tensors};
use crate::error::{AddContext, Result};
use crate::format::hf;
use crate::mapping::Library;
use crate::open::{Located, Model, OpenOptions};

impl Report {
    /// Reads all their weights, and holds those of a known family against its config. Their files then leave
    /// the model's side files, so that none is listed as unread.
    pub(super) fn check_components(
        &mut self,
        side: &'static str,
        located: &Located,
        model: &mut Model,
    ) -> Result<()> {
        let Some(components) = self.found(side, hf::other_components(&located.folder))? else {
            return Ok(());
        };
        for (name, tensors) in components {
            let folder = located.folder.within(&name);
            let named: Tensors =
                tensors.into_iter().map(|(key, tensor)| (format!("{name}/{key}"), tensor)).collect();
            self.check_values(side, &named)?;
            self.made(&format!("the weights of {name}"));
            forget_files(&mut model.checkpoint, &name, &hf::weight_files(&folder)?);

            // The user's own mappings are for the transformer.
            match hf::read_config(&folder).and_then(|config| Library::default().find(&config)) {
                Ok(_) => {
                    let component =
                        Located { source: folder.path.clone(), dir: folder.path.clone(), folder, ..*located };
                    let fits = component
                        .open(&OpenOptions::default())
                        .and_then(|model| model.check().context(&name));
                    self.found(side, fits)?;
                }
                Err(error) => {
                    let why = format!("{side}'s {name}: {error}, so names and shapes were not checked");
                    self.unproved(&format!("the shapes of {name}"), why);
                }
            }
        }
        Ok(())
    }
}

fn forget_files(checkpoint: &mut Checkpoint, component: &str, shards: &[String]) {
    let is_read = |file: &str| shards.iter().any(|shard| shard == file) || file.contains(".index.");
    let within = format!("{component}/");
    checkpoint.side_files.retain(|path, _| !path.strip_prefix(&within).is_some_and(is_read));
}
