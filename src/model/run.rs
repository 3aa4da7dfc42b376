//! Runs whole networks side by side, a layer at a time.

use std::fmt;
use std::ops::Range;

use rayon::prelude::*;

use super::blocks::Projection;
use super::pass::{Pass, State};
use super::streams::Streams;
use super::tower::{ImageTokens, TowerStage};
use super::{MtpLayer, Network, Tokens};
use crate::context::check_cancelled;
use crate::device::{Device, Matrix};
use crate::error::{AddContext, Result, ensure};
use crate::tensor::Tensor;

/// Which results are brought back from the device. All are computed in any case.
#[derive(Clone, Copy)]
pub struct Wanted {
    pub hidden: bool,
    pub logits: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stage {
    Embedding,
    Layer(usize),
    Mtp(usize),
}

/// A result of each network, with a row for each token.
pub enum Observation<'a> {
    /// The output of a stage, before any final norm. It is [`Network::width`] wide.
    Hidden { stage: Stage, values: &'a [Vec<f32>] },
    /// Some columns of the logits of the decoder or of an MTP layer. They come in order.
    /// A classifier's scores stand in their place, and so does a backbone's last hidden state.
    Logits { mtp: Option<usize>, columns: Range<usize>, values: &'a [Vec<f32>] },
}

impl fmt::Display for Stage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Embedding => f.write_str("embedding"),
            Self::Layer(index) => write!(f, "layer {index}"),
            Self::Mtp(index) => write!(f, "MTP layer {index}"),
        }
    }
}

/// Computes the networks in step, and hands each result to `observe` as soon as all have it.
pub fn run(
    device: &dyn Device,
    networks: &[&Network],
    tokens: &Tokens,
    wanted: Wanted,
    observe: &mut dyn FnMut(Observation) -> Result<()>,
) -> Result<()> {
    run_with_images(device, networks, tokens, None, wanted, observe)
}

/// The same, where some of the tokens may stand for images that a tower has run on.
pub fn run_with_images(
    device: &dyn Device,
    networks: &[&Network],
    tokens: &Tokens,
    images: Option<&ImageTokens>,
    wanted: Wanted,
    observe: &mut dyn FnMut(Observation) -> Result<()>,
) -> Result<()> {
    let first = networks.first().context("there is no model to run")?;
    let shape = |network: &Network| {
        let (layers, mtp, width) = (network.layers.len(), network.mtp.len(), network.hidden_size());
        let stages = [Stage::Layer(0)].into_iter().chain((0..mtp).map(Stage::Mtp));
        let streams: Vec<usize> = stages.map(|stage| network.stream_count(stage)).collect();
        let streams = if streams[0] > 1 { format!(" in {streams:?} streams") } else { String::new() };
        let (vocab, outputs, name) = (network.vocab(), network.outputs(), network.output_name());
        format!(
            "{layers} layers and {mtp} for MTP, {width} wide{streams}, with a vocabulary of {vocab} and {outputs} {name}"
        )
    };
    for other in networks {
        ensure!(
            shape(first) == shape(other),
            "one model has {}; the other has {}",
            shape(first),
            shape(other)
        );
    }
    tokens.check(first.vocab())?;
    device.schedule(schedule(networks));
    let text = Pass::of_text(device, &tokens.ids, tokens.length);
    let pass = Pass { placement: images.map_or(text.placement, |images| &images.placement), ..text };
    let mut run = Run { pass, networks, images, wanted, observe, values: vec![Vec::new(); networks.len()] };
    let result = run.all(tokens).and_then(|()| device.finish());
    device.schedule(Vec::new());
    result
}

/// The weights of a run, in the order of use.
fn schedule(networks: &[&Network]) -> Vec<Tensor> {
    let mut order: Vec<&Projection> = Vec::new();
    let pieces = 0..networks[0].output_layer.len();
    let heads = pieces.flat_map(|piece| networks.iter().map(move |network| &network.output_layer[piece]));
    for index in 0..networks[0].layers.len() {
        order.extend(networks.iter().flat_map(|network| network.layers[index].projections()));
    }
    order.extend(networks.iter().flat_map(|network| &network.streams).flat_map(Streams::projections));
    order.extend(heads.clone());
    for index in 0..networks[0].mtp.len() {
        for mtp in networks.iter().map(|network| &network.mtp[index]) {
            order.push(&mtp.join);
            order.extend(mtp.streams.iter().map(|streams| &streams.hidden));
            order.extend(mtp.layer.projections());
        }
        let streams = networks.iter().flat_map(|network| &network.mtp[index].streams);
        order.extend(streams.flat_map(|mtp| mtp.streams.projections()));
        order.extend(heads.clone());
    }
    order.into_iter().map(|projection| projection.linear.weight.clone()).collect()
}

struct Run<'a> {
    pass: Pass<'a>,
    networks: &'a [&'a Network],
    images: Option<&'a ImageTokens>,
    wanted: Wanted,
    observe: &'a mut dyn FnMut(Observation) -> Result<()>,
    /// The latest result of each network, on the host.
    values: Vec<Vec<f32>>,
}

impl Run<'_> {
    fn all(&mut self, tokens: &Tokens) -> Result<()> {
        let networks = self.networks;
        let start = |network| self.embed(network, &tokens.ids, self.images).map(State::new);
        let mut states = networks.iter().copied().map(start).collect::<Result<Vec<_>>>()?;
        self.report(Stage::Embedding, &states)?;
        let expand = |(network, state): (&&Network, State)| {
            Ok(State {
                hidden: self.pass.expand(state.hidden, network.stream_count(Stage::Layer(0)))?,
                ..state
            })
        };
        states = networks.iter().zip(states).map(expand).collect::<Result<_>>()?;
        for index in 0..networks[0].layers.len() {
            for (network, state) in networks.iter().zip(&mut states) {
                self.pass.layer(&network.layers[index], state).context(Stage::Layer(index))?;
                self.add_deepstack(index, &mut state.hidden)?;
            }
            self.report(Stage::Layer(index), &states)?;
        }
        self.predict(None, &mut states)?;

        for index in 0..networks[0].mtp.len() {
            let ids = tokens.ahead(index + 1);
            for (network, state) in networks.iter().zip(&mut states) {
                let mtp = &network.mtp[index];
                state.hidden = self.mtp_input(mtp, &self.embed(network, &ids, None)?, &state.hidden)?;
                self.pass.layer(&mtp.layer, state).context(Stage::Mtp(index))?;
            }
            self.report(Stage::Mtp(index), &states)?;
            self.predict(Some(index), &mut states)?;
        }
        Ok(())
    }

    fn embed(&self, network: &Network, ids: &[u32], images: Option<&ImageTokens>) -> Result<Matrix> {
        let (mut rows, width) = (network.embedding.look_up(ids)?, network.hidden_size());
        if let Some(images) = images {
            images.write(TowerStage::Projector, &mut rows, width);
        }
        self.pass.device.upload(&rows, width)
    }

    /// Adds what the tower has for image tokens after this layer, if anything.
    fn add_deepstack(&self, layer: usize, hidden: &mut Matrix) -> Result<()> {
        let (device, stage) = (self.pass.device, TowerStage::DeepStack(layer));
        let Some(images) = self.images.filter(|images| images.has(stage)) else { return Ok(()) };
        let mut rows = vec![0.0; hidden.rows * hidden.columns];
        images.write(stage, &mut rows, hidden.columns);
        device.add(hidden, &device.upload(&rows, hidden.columns)?)
    }

    fn mtp_input(&self, mtp: &MtpLayer, embedded: &Matrix, hidden: &Matrix) -> Result<Matrix> {
        let embedded = self.pass.device.norm(embedded, &mtp.embedding_norm)?;
        let hidden = self.pass.device.norm(hidden, &mtp.hidden_norm)?;
        if let Some(streams) = &mtp.streams {
            return self.pass.join_streams(streams, self.pass.project(&mtp.join, &embedded)?, hidden);
        }
        let (left, right) = if mtp.hidden_first { (hidden, embedded) } else { (embedded, hidden) };
        self.pass.project(&mtp.join, &self.pass.beside(&left, &right)?)
    }

    /// Brings a result of network `index` to the host.
    fn fetch(&mut self, index: usize, x: &Matrix) -> Result<()> {
        self.values[index].resize(x.rows * x.columns, 0.0);
        self.pass.device.download(x, &mut self.values[index])
    }

    fn report(&mut self, stage: Stage, states: &[State]) -> Result<()> {
        check_cancelled()?;
        if !self.wanted.hidden {
            return Ok(());
        }
        states.iter().enumerate().try_for_each(|(index, state)| self.fetch(index, &state.hidden))?;
        (self.observe)(Observation::Hidden { stage, values: &self.values })
    }

    /// Applies the final norm and the output layer. The next MTP layer sees what the norm gives, unless it
    /// takes over the streams.
    fn predict(&mut self, mtp: Option<usize>, states: &mut [State]) -> Result<()> {
        let networks = self.networks;
        let last = |(network, state): (&&Network, &State)| self.last_hidden(network, mtp, &state.hidden);
        let last = networks.iter().zip(states.iter()).map(last).collect::<Result<Vec<_>>>()?;
        self.output(mtp, &last)?;
        for ((network, state), last) in networks.iter().zip(states).zip(last) {
            let next = network.mtp.get(mtp.map_or(0, |index| index + 1));
            if next.is_some_and(|next| next.streams.is_none()) {
                state.hidden = last;
            }
        }
        Ok(())
    }

    /// What the output layer reads after the decoder, or after an MTP layer.
    fn last_hidden(&self, network: &Network, mtp: Option<usize>, hidden: &Matrix) -> Result<Matrix> {
        let (streams, norm) = match mtp.map(|index| &network.mtp[index]) {
            None => (network.streams.as_ref(), &network.norm),
            Some(mtp) => (mtp.streams.as_ref().map(|mtp| &mtp.streams), &mtp.norm),
        };
        let collapsed = streams.map(|streams| self.pass.collapse(streams, hidden)).transpose()?;
        match norm {
            Some(norm) => self.pass.device.norm(collapsed.as_ref().unwrap_or(hidden), norm),
            None => collapsed.context("the model has no final norm"),
        }
    }

    fn output(&mut self, mtp: Option<usize>, last: &[Matrix]) -> Result<()> {
        let networks = self.networks;
        if networks[0].output_layer.is_empty() && self.wanted.logits {
            last.iter().enumerate().try_for_each(|(index, last)| self.fetch(index, last))?;
            let columns = 0..networks[0].hidden_size();
            return (self.observe)(Observation::Logits { mtp, columns, values: &self.values });
        }
        for (piece, first) in networks[0].output_layer.iter().enumerate() {
            for (index, network) in networks.iter().enumerate() {
                let logits = self.pass.project(&network.output_layer[piece], &last[index])?;
                if self.wanted.logits {
                    self.fetch(index, &logits)?;
                    if network.logit_scale != 1.0 {
                        self.values[index].par_iter_mut().for_each(|logit| *logit *= network.logit_scale);
                    }
                    if let Some(cap) = network.logit_cap {
                        self.values[index]
                            .par_iter_mut()
                            .for_each(|logit| *logit = cap * (*logit / cap).tanh());
                    }
                }
            }
            if self.wanted.logits {
                let columns = first.parts[0].rows.clone();
                (self.observe)(Observation::Logits { mtp, columns, values: &self.values })?;
            }
        }
        Ok(())
    }
}
