//! Runs a language model on one sequence and writes its results.

use std::ops::Range;
use std::time::Instant;

use super::file::{INPUT_IDS, LAST_HIDDEN_STATE, LOGITS, ResultFile};
use super::prompt::Prompt;
use super::report::{ForwardReport, all_finite};
use super::{Input, Request, TensorType, is_megatron, network};
use crate::checkpoint::Tensors;
use crate::context::check_cancelled;
use crate::error::Result;
use crate::mapping::Head;
use crate::model::tower::{self, TowerStage};
use crate::model::{self, Network, Observation, Stage, Tokens, Wanted};
use crate::open::Model;
use crate::tensor::{DType, Tensor, settle};

pub fn run(model: &Model, input: Input, request: &Request) -> Result<ForwardReport> {
    let Request { device, out, hidden, repeat } = *request;
    let mut network = network(model)?;
    let Prompt { ids, tokens, mut images } = match input {
        Input::Tokens(ids) => Prompt::of_text(ids),
        Input::Tensors(tensors) => Prompt::of_tensors(tensors, model, &network)?,
    };
    let mut notes = images.as_ref().map_or(Vec::new(), |(.., placed)| placed.notes.clone());
    if images.is_some() && !network.mtp.is_empty() {
        notes.push("the MTP layers are run on text alone".into());
        network.mtp.clear();
    }
    if network.head != Head::Vocabulary {
        // They draft tokens, which this model does not predict.
        network.mtp.clear();
    }
    tokens.check(network.vocab())?;
    let mut results = blank_results(&network, tokens.length, hidden);
    for (tower, images, _) in images.iter().filter(|_| hidden) {
        let blank =
            |(stage, shape): (_, [usize; 2])| (tower_name(stage), Tensor::zeros(DType::F32, shape.into()));
        results.extend(tower.stages(images).into_iter().map(blank));
    }
    let file = ResultFile::create(out, &results)?;
    let ids: Vec<i64> = ids.into_iter().map(i64::from).collect();
    file.write(INPUT_IDS, bytemuck::cast_slice(&ids))?;

    let mut timed = |mut recorder: Option<&mut Recorder>| -> Result<f64> {
        let (start, logits) = (Instant::now(), recorder.is_some());
        if let Some((tower, images, placed)) = &mut images {
            tower::run(device, &[tower], images, &mut |stage, results| {
                if let Some(recorder) = recorder.as_mut().filter(|_| hidden) {
                    recorder.write(tower_name(stage), 0..results[0].columns, &device.values(results[0])?)?;
                }
                placed.take(device, stage, results[0])
            })?;
        }
        let (placed, wanted) =
            (images.as_ref().map(|(.., placed)| placed), Wanted { hidden: hidden && logits, logits });
        model::run_with_images(device, &[&network], &tokens, placed, wanted, &mut |event| {
            recorder.as_mut().map_or(Ok(()), |recorder| recorder.take(event, &network))
        })?;
        Ok(start.elapsed().as_secs_f64())
    };
    let mut recorder = Recorder {
        file,
        head: network.head,
        scored_position: scored_position(model, &tokens),
        scores: Vec::new(),
        next_token: 0,
        next_logit: f32::NEG_INFINITY,
        first_not_finite: None,
    };
    let seconds = timed(Some(&mut recorder))?;
    let repeat_seconds = (0..repeat).map(|_| timed(None)).collect::<Result<_>>()?;
    settle(model.stored.tensors.values())?;
    check_cancelled()?;
    recorder.file.commit()?;

    Ok(ForwardReport {
        destination: out.display().to_string(),
        pass: if is_megatron(model) { "megatron" } else { "hf" },
        device: device.name(),
        tokens: tokens.length,
        tensors: results.into_iter().map(|(name, tensor)| (name, TensorType::of(&tensor))).collect(),
        next_token: (network.head == Head::Vocabulary).then_some(recorder.next_token),
        scores: network.head.is_scores().then_some(recorder.scores),
        first_not_finite: recorder.first_not_finite,
        seconds,
        repeat_seconds,
        notes: [network.notes(), notes, notes_on_head(model), device.take_notes()].concat(),
    })
}

fn hidden_name(stage: Stage) -> String {
    match stage {
        Stage::Embedding => "embedding".into(),
        Stage::Layer(index) => format!("hidden.{index}"),
        Stage::Mtp(index) => format!("mtp_hidden.{index}"),
    }
}

fn tower_name(stage: TowerStage) -> String {
    match stage {
        TowerStage::Embedding => "vision_embedding".into(),
        TowerStage::Block(index) => format!("vision_hidden.{index}"),
        TowerStage::DeepStack(index) => format!("deepstack.{index}"),
        TowerStage::Projector => "image_features".into(),
    }
}

fn notes_on_head(model: &Model) -> Vec<String> {
    // Embedding and reward models often bring code of their own, such as attention in both directions.
    let has_code =
        model.head() != Head::Vocabulary && model.checkpoint.config.json().contains_key("auto_map");
    let code = has_code.then(|| "the code that config.json names in auto_map is not run".to_owned());
    model.note_on_bias().into_iter().chain(code).collect()
}

/// transformers scores a sequence by its last token that is not padding.
fn scored_position(model: &Model, tokens: &Tokens) -> usize {
    let padding = model.checkpoint.config.get("pad_token_id").and_then(|id| id.as_u64());
    tokens.ids.iter().rposition(|&id| Some(id.into()) != padding).unwrap_or(0)
}

fn logits_name(head: Head, mtp: Option<usize>) -> String {
    let main = if head == Head::Absent { LAST_HIDDEN_STATE } else { LOGITS };
    mtp.map_or(main.into(), |index| format!("mtp_logits.{index}"))
}

/// Zeros with the names and shapes of the results.
fn blank_results(network: &Network, tokens: usize, hidden: bool) -> Tensors {
    let (layers, mtp) = (0..network.layers.len(), 0..network.mtp.len());
    let stages =
        [Stage::Embedding].into_iter().chain(layers.map(Stage::Layer)).chain(mtp.clone().map(Stage::Mtp));
    let outputs = stages.filter(|_| hidden).map(|stage| (hidden_name(stage), network.width(stage)));
    let logits = [None]
        .into_iter()
        .chain(mtp.map(Some))
        .map(|mtp| (logits_name(network.head, mtp), network.outputs()));
    let floats =
        outputs.chain(logits).map(|(name, width)| (name, Tensor::zeros(DType::F32, vec![tokens, width])));
    floats.chain([(INPUT_IDS.into(), Tensor::zeros(DType::I64, vec![tokens]))]).collect()
}

/// Writes the results as they come, and keeps what the account says of them.
struct Recorder {
    file: ResultFile,
    head: Head,
    scored_position: usize,
    scores: Vec<f32>,
    /// The best at the last position so far, and its logit.
    next_token: usize,
    next_logit: f32,
    first_not_finite: Option<String>,
}

impl Recorder {
    fn take(&mut self, event: Observation, network: &Network) -> Result<()> {
        let (name, columns, values) = match event {
            Observation::Hidden { stage, values } => {
                (hidden_name(stage), 0..network.width(stage), &values[0])
            }
            Observation::Logits { mtp, columns, values } => {
                (logits_name(self.head, mtp), columns, &values[0])
            }
        };
        if name == LOGITS && self.head.is_scores() {
            self.scores.extend(values.chunks(columns.len()).nth(self.scored_position).unwrap_or_default());
        } else if name == LOGITS {
            for (token, &logit) in columns.clone().zip(&values[values.len() - columns.len()..]) {
                if logit > self.next_logit {
                    (self.next_token, self.next_logit) = (token, logit);
                }
            }
        }
        self.write(name, columns, values)
    }

    fn write(&mut self, name: String, columns: Range<usize>, values: &[f32]) -> Result<()> {
        let (written, finite) =
            rayon::join(|| self.file.write_columns(&name, columns, values), || all_finite(values));
        if !finite {
            self.first_not_finite.get_or_insert(name);
        }
        written
    }
}
