//! The parallel sizes at which Megatron can hold a model, and what each rank then holds.

use std::collections::BTreeMap;

use serde::Serialize;

use crate::config::Config;
use crate::error::{Result, ensure};
use crate::job::Sharding;
use crate::mapping::{Family, Parallelism, Role, Section, Setting, Stored};
use crate::open::Mapped;
use crate::tensor::DType;

const LARGEST_SIZE: usize = 1024;
/// Where a mapping marks no axis every size divides, and trying them all would be slow.
const MOST_TRIED: usize = 48;
/// The GPUs of one node, beyond which TP is rarely used.
const USUAL_TP: usize = 8;

#[derive(Serialize)]
pub struct Sizing {
    pub valid_sizes: ValidSizes,
    /// With uneven stages.
    pub largest_pp: usize,
    pub per_rank: Vec<Share>,
    #[serde(skip)]
    pub has_experts: bool,
}

/// Each with the other sizes at 1.
#[derive(Serialize)]
pub struct ValidSizes {
    pub tp: Vec<usize>,
    /// Those that give even stages.
    pub pp: Vec<usize>,
    pub ep: Vec<usize>,
    pub etp: Vec<usize>,
}

/// The weights of the fullest rank, without gradients or optimizer state.
#[derive(Serialize)]
pub struct Share {
    pub tp: usize,
    pub pp: usize,
    pub ep: usize,
    pub etp: usize,
    pub bytes: usize,
}

/// A model in the layout of a trainer.
struct Sizer<'a> {
    family: &'a Family,
    config: &'a Config,
    setting: Setting,
    stored: BTreeMap<String, Stored>,
    has_experts: bool,
}

impl Sizing {
    /// None if the family has no Megatron layout. Unless sizes are `asked`, the usual ones are shown.
    pub fn of(
        mapped: &Mapped,
        config: &Config,
        dtype: DType,
        asked: Option<&Sharding>,
    ) -> Result<Option<Self>> {
        let Mapped { family, setting, .. } = mapped;
        let trainers = family.trainers();
        let Some(&framework) = trainers.iter().find(|it| **it == setting.framework).or(trainers.first())
        else {
            return Ok(None);
        };
        let setting = Setting { framework, layer_keys: None, ..setting.clone() };
        let present = mapped.layout.optional_sections();
        let layout = family.expand(config, &setting)?.without(|section| match section {
            Section::Vision => !setting.vision,
            _ => section.goes_with_towers() && !present.contains(&section),
        });
        let has_experts = layout.rules.iter().any(|rule| rule.role == Role::Expert);
        let sizer = Sizer { family, config, setting, stored: layout.stored()?, has_experts };

        let largest_pp = layout.pipeline_layers();
        let valid_sizes = sizer.valid_sizes(largest_pp);
        let shown = match asked {
            Some(asked) => vec![sizer.settle(asked)?],
            None => valid_sizes.usual(),
        };
        let share = |sizes: Parallelism| {
            let Parallelism { tp, pp, ep, etp, .. } = sizes;
            Ok(Share { tp, pp, ep, etp, bytes: sizer.fullest(sizes)?.saturating_mul(dtype.size()) })
        };
        let per_rank = shown.into_iter().map(share).collect::<Result<_>>()?;
        Ok(Some(Self { valid_sizes, largest_pp, per_rank, has_experts }))
    }
}

impl ValidSizes {
    fn usual(&self) -> Vec<Parallelism> {
        let one = Parallelism::default();
        let by_tp = self.tp.iter().filter(|tp| **tp <= USUAL_TP).map(|&tp| Parallelism { tp, ..one });
        let by_ep = self.ep.iter().filter(|ep| **ep > 1).map(|&ep| Parallelism { ep, ..one });
        by_tp.chain(by_ep).collect()
    }
}

impl Sizer<'_> {
    /// An expert TP that was not given is the one that a conversion would take.
    fn settle(&self, asked: &Sharding) -> Result<Parallelism> {
        let parallelism = asked.parallelism();
        ensure!(
            self.has_experts || parallelism.ep == 1,
            "EP {} needs experts, and this model has none", parallelism.ep; "leave --ep out"
        );
        if asked.etp.is_some() {
            return Ok(parallelism);
        }
        let etp = self.family.default_etp(self.config, &Setting { parallelism, ..Setting::default() })?;
        Ok(Parallelism { etp, ..parallelism })
    }

    fn valid_sizes(&self, layers: usize) -> ValidSizes {
        let one = Parallelism::default();
        let mut distinct: Vec<(&String, &Stored)> = Vec::new();
        for (key, stored) in &self.stored {
            if distinct.iter().all(|(_, known)| known.axes != stored.axes) {
                distinct.push((key, stored));
            }
        }
        let valid = |with: &dyn Fn(usize) -> Parallelism| -> Vec<usize> {
            // Most sizes fail this, which is much quicker than expanding the mapping again.
            let divides = |size: &usize| {
                distinct.iter().all(|(key, stored)| stored.elements_per_rank(key, &with(*size)).is_ok())
            };
            let tried = (1..=LARGEST_SIZE).filter(divides).take(MOST_TRIED);
            tried.filter(|size| self.fullest(with(*size)).is_ok()).collect()
        };
        ValidSizes {
            tp: valid(&|tp| Parallelism { tp, ..one }),
            pp: (1..=layers).filter(|pp| layers.is_multiple_of(*pp)).collect(),
            ep: if self.has_experts { valid(&|ep| Parallelism { ep, ..one }) } else { vec![1] },
            etp: if self.has_experts { valid(&|etp| Parallelism { etp, ..one }) } else { vec![1] },
        }
    }

    /// The elements on the fullest rank; an error where the sizes do not fit.
    fn fullest(&self, sizes: Parallelism) -> Result<usize> {
        let mut stages = vec![0usize; sizes.pp];
        for (key, stored) in &self.stored {
            let elements = stored.elements_per_rank(key, &sizes)?;
            for index in 0..stored.stack().map_or(1, |layer| layer.count) {
                let stage = &mut stages[stored.stage(index, &sizes)?];
                *stage = stage.saturating_add(elements);
            }
        }
        let setting = Setting { parallelism: sizes, ..self.setting.clone() };
        self.family.expand(self.config, &setting)?.admissible()?;
        Ok(stages.into_iter().max().unwrap_or(0))
    }
}
