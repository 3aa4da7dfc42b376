//! A tensor and the shares that tensor-parallel ranks hold of it. A rank's share is its piece of each
//! marked part of the axis, so that of `gate + up` is its gate rows and then its up rows.

use crate::error::{AddContext, Error, Result, ensure};
use crate::mapping::{Mark, Segment};
use crate::tensor::{Scratch, Tensor};

/// The axis along which tensor parallelism cuts a tensor.
pub struct Cut<'a> {
    pub axis: usize,
    pub mark: Mark,
    pub segments: &'a [Segment],
}

impl<'a> Cut<'a> {
    /// None if every rank holds all of it.
    pub fn of(axes: &'a [Vec<Segment>]) -> Result<Option<Self>> {
        let mut cuts = axes.iter().enumerate().filter_map(|(axis, segments)| {
            let mark = segments.iter().find_map(|segment| segment.mark.filter(|mark| *mark != Mark::Ep))?;
            Some(Self { axis, mark, segments })
        });
        let cut = cuts.next();
        ensure!(cuts.next().is_none(), "the mapping cuts it along two axes, which ranks cannot hold");
        Ok(cut)
    }

    /// The length of each part within a share.
    fn share_lens(&self, ways: usize) -> Result<Vec<usize>> {
        let name = self.mark.describe();
        let share_len = |&Segment { len, mark, .. }: &Segment| {
            let ways = if mark.is_some() { ways } else { 1 };
            ensure!(len.is_multiple_of(ways), "a width of {len} does not divide by {name} {ways}");
            Ok(len / ways)
        };
        self.segments.iter().map(share_len).collect()
    }

    /// The shares of ranks 0 to `ways`. A vocabulary is cut as it is, padding and all.
    pub fn split(&self, tensor: &Tensor, ways: usize) -> Result<Vec<Tensor>> {
        if self.mark == Mark::Vocab {
            return equal_slices(tensor, self.axis, ways);
        }
        let lens = self.share_lens(ways)?;
        let share = |rank: usize| {
            let mut end = 0;
            let pieces = self.segments.iter().zip(&lens).map(|(segment, len)| {
                let start = end + if segment.mark.is_some() { rank * len } else { 0 };
                end += segment.len;
                tensor.slice(self.axis, start..start + len)
            });
            Tensor::concat(pieces.collect::<Result<_>>()?, self.axis)
        };
        (0..ways).map(share).collect()
    }

    /// The tensor of which these are the shares.
    pub fn join(&self, key: &str, shares: Vec<Tensor>) -> Result<Tensor> {
        if self.mark == Mark::Vocab || shares.len() == 1 {
            return Tensor::concat(shares, self.axis).map_err(Error::into_damaged);
        }
        let lens = self.share_lens(shares.len())?;
        let (wanted, axis): (usize, _) = (lens.iter().sum(), self.axis);
        if let Some(share) = shares.iter().find(|share| share.shape().get(axis) != Some(&wanted)) {
            let cause =
                format!("a rank holds {share:?}, but config.json calls for {wanted} along axis {axis}");
            return Err(Error::damaged(cause).hint("check that the config is this model's"));
        }
        let (mut pieces, mut start) = (Vec::new(), 0);
        for (segment, len) in self.segments.iter().zip(lens) {
            let of_ranks = shares.iter().map(|share| share.slice(axis, start..start + len));
            let of_ranks = of_ranks.collect::<Result<Vec<_>>>()?;
            if segment.mark.is_some() {
                pieces.extend(of_ranks);
            } else {
                let named =
                    of_ranks.into_iter().enumerate().map(|(rank, piece)| (format!("rank {rank}"), piece));
                pieces.push(agreed(key, named.collect())?);
            }
            start += len;
        }
        Tensor::concat(pieces, axis).map_err(Error::into_damaged)
    }
}

pub fn equal_slices(tensor: &Tensor, axis: usize, ways: usize) -> Result<Vec<Tensor>> {
    let len = *tensor.shape().get(axis).with_context(|| format!("{tensor:?} has no axis {axis}"))?;
    ensure!(len.is_multiple_of(ways), "a length of {len} does not divide by TP {ways}");
    (0..ways).map(|rank| tensor.slice(axis, len / ways * rank..len / ways * (rank + 1))).collect()
}

/// The tensor of which these are copies, each with the name of its holder. They are compared as it
/// is read, so that opening a checkpoint reads no weights.
pub fn agreed(key: &str, copies: Vec<(String, Tensor)>) -> Result<Tensor> {
    let (holders, copies): (Vec<String>, Vec<Tensor>) = copies.into_iter().unzip();
    let first = copies.first().context("no rank holds it")?.clone();
    let key = key.to_owned();
    let differs = move |index: usize| {
        Error::damaged(format!(
            "{key} differs between {} and {}, which should be copies",
            holders[0], holders[index]
        ))
        .hint("the ranks drifted apart in training, or the files come from different saves")
    };
    if let Some(index) =
        copies.iter().position(|it| (it.dtype(), it.shape()) != (first.dtype(), first.shape()))
    {
        return Err(differs(index));
    }
    if copies.len() == 1 {
        return Ok(first);
    }
    Ok(Tensor::computed(first.dtype(), first.shape().into(), copies.clone(), move |region, out| {
        first.fill(region, out)?;
        let mut theirs = Scratch::new(out.len());
        for (index, copy) in copies.iter().enumerate().skip(1) {
            copy.fill(region, &mut theirs)?;
            if *theirs != *out {
                return Err(differs(index));
            }
        }
        Ok(())
    }))
}
