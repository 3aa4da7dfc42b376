//! Checks that a running server serves a checkpoint.
//!
//! The server is reached over [`http`], and asked which of its [`models`] to use. It continues some
//! [`prompts`], and the [`generation`] is read from each [`reply`] as token ids with log-probabilities,
//! by their [`spelling`] where it gives no ids. The [`reference`] pass then runs over the same tokens
//! twice: in f32, and with the [`rounding`] of an engine. The two differ by the *noise*, and the server's
//! [`agreement`] with the first must be within a few times that.

mod agreement;
mod generation;
#[cfg_attr(not(feature = "hub"), path = "no_http.rs")]
mod http;
mod models;
mod prompts;
mod reference;
mod reply;
mod rounding;
mod spelling;

use std::time::Duration;

pub use self::agreement::Agreement;
use self::agreement::Figures;
use self::generation::{Generator, Sequence};
use self::http::Endpoint;
use self::models::Served;
use self::prompts::Prompts;
use self::rounding::{Arithmetic, RoundingDevice};
use self::spelling::Spellings;
use super::merged::Merge;
use super::report::{Report, Setting};
use super::tiles::{defer_checks, failed_checks};
use super::{SIDES, Verify, view};
use crate::device::{self, Device};
use crate::error::{Error, Result, counted, ensure};
use crate::forward;
use crate::mapping::Head;
use crate::model::Network;
use crate::open::{self, Model, OpenOptions};
use crate::option::SEQ_LEN;

const SIDE: &str = SIDES[0];
const USUAL_TIMEOUT: Duration = Duration::from_secs(60);
/// Under a wider tolerance, in nats, another fine-tune of the same base could pass.
const WIDE_TOLERANCE: f64 = 0.3;

/// One check of a server against a model.
struct Check<'a> {
    options: &'a Verify,
    endpoint: Endpoint,
    served: Served,
    device: Box<dyn Device>,
}

pub fn examine(url: &str, options: &Verify, open: &OpenOptions) -> Result<Report> {
    // The server comes first, so that nobody waits for a download to hear that it is down.
    let endpoint = Endpoint::new(url, options.server_timeout.map_or(USUAL_TIMEOUT, Duration::from_secs_f64))?;
    let served = models::choose(&endpoint, options)?;
    let check = Check { options, endpoint, served, device: device::open(options.device, options.precision)? };

    let mut report = Report::new(&[&options.a.path], options);
    let outcome = open_model(options, open, &mut report).and_then(|opened| match opened {
        Some((model, network)) => check.run(&model, &network, &mut report),
        None => Ok(()),
    });
    report.found(SIDE, outcome)?;
    if report.server.is_none() {
        report.unproved("the server", "no log-probabilities were compared".into());
    }
    Ok(report)
}

/// The model and what an engine computes of it, or none if the report now says that it is damaged.
fn open_model(options: &Verify, open: &OpenOptions, report: &mut Report) -> Result<Option<(Model, Network)>> {
    let located = open::locate(&options.a.path, open.download)?;
    let Some(mut model) = report.open(0, &located, open)? else { return Ok(None) };
    ensure!(
        !model.checkpoint.config.is_diffusers(),
        "a server is checked by the tokens that it predicts, and a diffusion model predicts none"
    );
    defer_checks(model.stored.tensors.values());
    report.check_quantization(SIDE, &model)?;
    report.check_run(SIDE, &model)?;
    let mut network = match options.adapters.is_empty() {
        true => forward::network(&model)?,
        false => Merge::new(&mut model, &options.adapters, open, report)?.unmerged()?,
    };
    ensure!(
        network.head == Head::Vocabulary,
        "{} gives {}, and a server is checked by the tokens that it predicts",
        options.a.path.display(),
        network.output_name()
    );
    network.mtp.clear();
    network.side_with_megatron();
    Ok(Some((model, network)))
}

impl Check<'_> {
    fn run(&self, model: &Model, network: &Network, report: &mut Report) -> Result<()> {
        let Self { options, endpoint, served, device } = self;
        served.notes.iter().for_each(|note| report.note(note.clone()));
        let prompts = Prompts::choose(options, &model.checkpoint, network.vocab(), served.context, report)?;
        let spellings = Spellings::of(&model.checkpoint);
        let mut generator = Generator::new(endpoint, served, &spellings, options.seed.unwrap_or(0));
        let sequences = generator.continue_all(&prompts)?;
        if let all @ [first, ..] = &generator.failures[..] {
            report.note(format!(
                "{} failed, and shorter ones were made: {first}",
                counted(all.len(), "request")
            ));
        }
        if let Some(difference) = larger_vocabulary(&sequences, network.vocab()) {
            report.settings.get_or_insert_default().push(difference);
            return Ok(());
        }

        let arithmetic = Arithmetic::of(model);
        let rounding = RoundingDevice::new(device.as_ref(), &arithmetic, model, network);
        let passes = reference::predict([device.as_ref(), &rounding], network, &sequences, model);
        report.all_found(SIDE, failed_checks(model.stored.tensors.values()))?;
        let [exact, rounded] = passes?;
        if !exact.iter().chain(&rounded).all(reference::Prediction::is_finite) {
            let error = Error::damaged("its forward pass gives NaN or infinity");
            return Err(error.hint("verify it alone, without a server, to find the tensor"));
        }

        let figures = Figures::measure(&sequences, &exact, &rounded);
        let agreement = Agreement {
            url: endpoint.to_string(),
            model: served.name.as_deref().map(|name| endpoint.quote(name)),
            engine: served.engine.as_deref().map(|name| endpoint.quote(name)),
            device: device.name(),
            input: prompts.input,
            prompts: sequences.len(),
            arithmetic: arithmetic.to_string(),
            tolerance: options.tolerance.unwrap_or(arithmetic.margin() * figures.noise),
            max_kl: options.max_kl,
            figures,
        };
        list_unproved(model, &sequences, rounding.unreached_experts(), report);
        if options.tolerance.is_none() && agreement.tolerance > WIDE_TOLERANCE {
            let why = format!(
                "rounding alone moves this model by {:.2} nats, so a model that is near it would pass too",
                agreement.figures.noise
            );
            report.unproved("small differences", why);
        }
        network.unproved.iter().for_each(|(what, why)| report.unproved(what, why.clone()));
        network.notes().into_iter().chain(device.take_notes()).for_each(|note| report.note(note));
        agreement.diagnosis().into_iter().for_each(|note| report.note(note));
        report.server = Some(agreement);
        Ok(())
    }
}

/// A token that the model does not have shows at once that the server has another model.
fn larger_vocabulary(sequences: &[Sequence], vocab: usize) -> Option<Setting> {
    let largest = sequences.iter().flat_map(Sequence::tokens).max().filter(|&id| id as usize >= vocab)?;
    Some(Setting {
        name: "vocab_size".into(),
        a: vocab.into(),
        b: format!("more than {largest}").into(),
        between: Some(["the checkpoint".into(), "the server".into()]),
    })
}

/// Names what no generated token depends on.
fn list_unproved(
    model: &Model,
    sequences: &[Sequence],
    [unreached, experts]: [usize; 2],
    report: &mut Report,
) {
    report.skipped("the tokenizer", "the prompts were token ids, with no chat template".into());
    let longest = sequences.iter().map(|sequence| sequence.tokens().count()).max().unwrap_or(0);
    report.skipped("longer contexts", format!("no sequence had over {longest} tokens; {SEQ_LEN} gives more"));
    for section in view::optional_sections(&view::weights(model)) {
        let name = format!("the {}", section.describe());
        report.unproved(&name, format!("the log-probabilities of text do not depend on {name}"));
    }
    if unreached > 0 {
        report
            .unproved("some experts", format!("no token was routed to {unreached} of the {experts} experts"));
    }
}
