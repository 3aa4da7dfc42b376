//! Several residual streams in place of one.
//!
//! The hidden state holds a token's [`Streams`] end to end in one wide row. Each starts as a copy of the
//! embedding. A sublayer's [`Connection`] reads one input from them, and writes the block's output back to
//! all. Before a final norm, a [`Collapse`] makes them one again.

pub(super) mod gated;

use self::gated::{Gates, StreamMixer};
use super::blocks::{Projection, starts};
use super::layer::{Block, Sublayer};
use super::pass::Pass;
use super::{Network, Stage};
use crate::device::{Matrix, StreamWeights};
use crate::error::{Result, ensure};

/// No model has more than a few, and the work for each token grows with the square.
pub const MOST_STREAMS: usize = 64;
/// Sinkhorn-Knopp settles long before. The bound keeps a wrong setting from running for hours.
pub const MOST_ITERATIONS: usize = 1000;

pub struct Streams {
    pub count: usize,
    pub collapse: Collapse,
}

#[allow(clippy::large_enum_variant)]
pub enum Collapse {
    Mean,
    /// A sum by weights to read by, the only ones that this connection has.
    Weighted(HyperConnection),
    Gated(StreamMixer),
}

#[allow(clippy::large_enum_variant)]
pub enum Connection {
    Hyper(HyperConnection),
    Gated(Gates),
}

/// A manifold-constrained hyper-connection: each token's streams give their own weights.
pub struct HyperConnection {
    /// Reads all the streams.
    pub logits: Projection,
    pub weights: StreamWeights,
}

/// An MTP layer that takes over the streams as they were before the collapse, and has its own after it.
pub struct MtpStreams {
    /// Reads each normalised stream. The layer's `join` then reads only the embedding, and adds to each.
    pub hidden: Projection,
    pub streams: Streams,
}

/// How a block's output goes back into the streams that its input was read from.
pub(super) struct Writing {
    gains: Matrix,
    mixing: Option<Matrix>,
}

impl Network {
    /// Fails unless just those sublayers that work on several streams have a connection to them.
    pub(super) fn check_streams(&self) -> Result<()> {
        let decoder = self
            .layers
            .iter()
            .enumerate()
            .map(|(index, layer)| (Stage::Layer(index), layer, self.streams.is_some()));
        let mtp = self
            .mtp
            .iter()
            .enumerate()
            .map(|(index, mtp)| (Stage::Mtp(index), &mtp.layer, mtp.streams.is_some()));
        for (stage, layer, several) in decoder.chain(mtp) {
            // An n-gram table reads and writes all the streams itself.
            let is_connected =
                |one: &Sublayer| one.connection.is_some() || matches!(one.block, Block::NGrams(_));
            let fits = layer.sublayers.iter().all(|sublayer| is_connected(sublayer) == several);
            let fault = if several {
                "lacks a connection to the residual streams"
            } else {
                "has hyper-connections, but one residual stream"
            };
            ensure!(fits, "{stage} {fault}");
        }
        Ok(())
    }
}

impl Streams {
    pub fn projections(&self) -> Vec<&Projection> {
        match &self.collapse {
            Collapse::Mean => Vec::new(),
            Collapse::Weighted(connection) => vec![&connection.logits],
            Collapse::Gated(StreamMixer { down, up, .. }) => vec![down, up],
        }
    }

    pub fn projections_mut(&mut self) -> Vec<&mut Projection> {
        match &mut self.collapse {
            Collapse::Mean => Vec::new(),
            Collapse::Weighted(connection) => vec![&mut connection.logits],
            Collapse::Gated(StreamMixer { down, up, .. }) => vec![down, up],
        }
    }
}

impl Connection {
    pub fn projections(&self) -> Vec<&Projection> {
        match self {
            Self::Hyper(connection) => vec![&connection.logits],
            Self::Gated(Gates { mixer: StreamMixer { down, up, .. }, inject }) => vec![down, up, inject],
        }
    }

    pub fn projections_mut(&mut self) -> Vec<&mut Projection> {
        match self {
            Self::Hyper(connection) => vec![&mut connection.logits],
            Self::Gated(Gates { mixer: StreamMixer { down, up, .. }, inject }) => vec![down, up, inject],
        }
    }

    /// For [`super::Network::settings`].
    pub(super) fn settings(&self) -> Vec<(&'static str, String)> {
        match self {
            Self::Gated(gates) => gates.settings(),
            Self::Hyper(HyperConnection { weights, .. }) => vec![
                ("hc_mult", weights.count.to_string()),
                ("hc_sinkhorn_iters", weights.iterations.to_string()),
                ("hc_eps", format!("{:e}", weights.epsilon)),
                ("hc_norm_eps_inside_sqrt", (weights.beside_root == 0.0).to_string()),
            ],
        }
    }
}

impl Pass<'_> {
    /// `count` copies of each row, end to end.
    pub fn expand(&self, x: Matrix, count: usize) -> Result<Matrix> {
        if count == 1 {
            return Ok(x);
        }
        self.device.pick_columns(&x, None, &starts(0, x.columns, 1).repeat(count))
    }

    pub(super) fn collapse(&self, streams: &Streams, x: &Matrix) -> Result<Matrix> {
        let count = streams.count;
        let weights = match &streams.collapse {
            Collapse::Mean => self.device.upload(&vec![1.0 / count as f32; x.rows * count], count)?,
            Collapse::Weighted(connection) => self.stream_weights(connection, x)?,
            Collapse::Gated(mixer) => return self.mix_streams(mixer, x),
        };
        self.device.read_streams(x, &weights)
    }

    /// A block's input.
    pub(super) fn read_streams(&self, connection: &Connection, x: &Matrix) -> Result<(Matrix, Writing)> {
        match connection {
            Connection::Gated(gates) => {
                let (input, gains) = self.read_gated_streams(gates, x)?;
                Ok((input, Writing { gains, mixing: None }))
            }
            Connection::Hyper(connection) => {
                let (weights, count) = (self.stream_weights(connection, x)?, connection.weights.count);
                let part = |first, size| self.device.pick_columns(&weights, None, &starts(first, size, 1));
                let gains = part(count, count)?;
                let mixing = Some(part(2 * count, count * count)?);
                Ok((self.device.read_streams(x, &part(0, count)?)?, Writing { gains, mixing }))
            }
        }
    }

    pub(super) fn write_streams(&self, x: &mut Matrix, change: &Matrix, writing: &Writing) -> Result<()> {
        self.device.write_streams(x, change, &writing.gains, writing.mixing.as_ref())
    }

    fn stream_weights(&self, connection: &HyperConnection, x: &Matrix) -> Result<Matrix> {
        self.device.stream_weights(x, &self.project(&connection.logits, x)?, &connection.weights)
    }

    /// The streams with which an MTP layer starts. Both inputs are normalised, and `embedded` is projected.
    pub(super) fn join_streams(&self, mtp: &MtpStreams, embedded: Matrix, hidden: Matrix) -> Result<Matrix> {
        let width = hidden.columns;
        let each = self.project(&mtp.hidden, &hidden.with_columns(embedded.columns))?;
        let mut joined = self.expand(embedded, mtp.streams.count)?;
        self.device.add(&mut joined, &each.with_columns(width))?;
        Ok(joined)
    }
}
