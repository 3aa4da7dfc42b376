//! The library, through its public interface alone.

use std::fs;
use std::path::Path;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Barrier};

use tempfile::TempDir;
use zoo::job::{
    FloatType, Fp8Options, Group, Int4Options, Lora, Method, NumberFormat, OutputFormat, Part, Quantize,
    Sharding, Source, Step, Strategy,
};
use zoo::{Context, Digest, Error, Event, Job, MegatronOptions, Model, Task, Trainer, Verify, Written};

const MOE: &str = "tests/fixtures/quant/hf";
const DENSE: &str = "tests/fixtures/megatron/qwen3-tp2-pp2/hf";
const TRAINED: &str = "tests/fixtures/megatron/qwen3-tp2-pp2/megatron";

fn int4(change: impl FnOnce(&mut Int4Options)) -> Step {
    let mut options = Int4Options::default();
    change(&mut options);
    Step::Quantize(Quantize::new(NumberFormat::Int4(options)))
}

fn megatron(change: impl FnOnce(&mut Sharding)) -> OutputFormat {
    let mut sharding = Sharding::default();
    change(&mut sharding);
    OutputFormat::Megatron(sharding)
}

fn weights(folder: &Path) -> Vec<u8> {
    fs::read(folder.join("model.safetensors")).unwrap()
}

fn text(error: &Error) -> String {
    format!("{error}; {}", error.way_out().unwrap_or_default())
}

#[test]
fn of_two_jobs_that_run_at_once_one_is_cancelled_and_resumes() {
    let scratch = TempDir::new().unwrap();
    let job = |name: &str| Job::new(MOE, scratch.path().join(name)).then(int4(|_| {}));
    // Neither goes on until both are writing.
    let both_write = Arc::new(Barrier::new(2));
    let context = |threads: usize, cancels: bool| {
        let (plain, both_write) = (Context::default().threads(threads), both_write.clone());
        let (own, heard) = (plain.clone(), Arc::new(AtomicU64::new(0)));
        let most = heard.clone();
        let listening = plain.on_event(move |event| match event {
            Event::Started(Task::Writing) => {
                assert_eq!(rayon::current_num_threads(), threads);
                both_write.wait();
            }
            Event::Progress { done, .. } => {
                most.fetch_max(done, Relaxed);
                if cancels && done > 0 {
                    own.cancel();
                }
            }
            _ => {}
        });
        (listening, heard)
    };
    let ((first, first_heard), (second, second_heard)) = (context(1, true), context(3, false));
    let (cancelled, finished) = std::thread::scope(|scope| {
        let cancelled = scope.spawn(|| job("a").run(&first));
        let finished = job("b").run(&second);
        (cancelled.join().unwrap(), finished.unwrap())
    });

    assert_eq!(cancelled.unwrap_err().to_string(), "interrupted");
    assert!(finished.committed && !scratch.path().join("a").exists());
    assert_eq!(second_heard.load(Relaxed), finished.bytes_written);
    assert!((1..finished.bytes_written).contains(&first_heard.load(Relaxed)));
    assert!(job("a").run(&Context::default()).unwrap().committed);
    assert_eq!(weights(&scratch.path().join("a")), weights(&scratch.path().join("b")));
}

#[test]
fn a_job_travels_as_json_and_its_parts_meet() {
    let (scratch, context) = (TempDir::new().unwrap(), Context::default());
    let (whole, parts) = (scratch.path().join("whole"), scratch.path().join("parts"));
    let mut job = Job::new(MOE, &parts).then(Step::Cast(FloatType::F16)).then(int4(|_| {}));
    job.target.part = Some(Part { index: 0, count: 2 });
    let sent: Job = serde_json::from_str(&serde_json::to_string(&job).unwrap()).unwrap();
    assert_eq!(sent, job);
    assert!(!sent.run(&context).unwrap().committed);

    // Version 1 as someone would write it by hand. Later releases must read this.
    let typed = serde_json::json!({
        "version": 1,
        "source": {"path": MOE},
        "steps": [{"cast": "f16"}, {"quantize": {"format": {"int4": {"group": {"columns": 64}}}}}],
        "target": {"folder": parts, "part": {"index": 1, "count": 2}},
    });
    assert!(serde_json::from_value::<Job>(typed.clone()).unwrap().run(&context).unwrap().committed);
    job.target.part = None;
    job.target.folder = whole.clone();
    job.run(&context).unwrap();
    assert_eq!(weights(&parts), weights(&whole));

    let changed = |from: &str, to: &str| serde_json::from_str::<Job>(&typed.to_string().replace(from, to));
    assert!(changed("\"group\"", "\"groups\"").is_err());
    let later = changed("\"version\":1", "\"version\":2").unwrap();
    assert!(later.dry_run(&context).unwrap_err().to_string().contains("version 2"));
}

#[test]
fn a_bad_job_is_an_error_that_names_no_flag() {
    let scratch = TempDir::new().unwrap();
    let (out, taken) = (scratch.path().join("out"), scratch.path().join("taken"));
    Job::new(DENSE, &taken).run(&Context::default()).unwrap();
    let job = || Job::new(MOE, &out);
    let adapt = || Step::Adapt(vec![Lora::new("tests/fixtures/art/checkpoint")]);
    let changed = |change: fn(&mut Job)| {
        let mut job = job();
        change(&mut job);
        job
    };
    let mut no_block = Fp8Options::default();
    no_block.strategy = Some(Strategy::Block([0, 128]));
    let mut no_scale = Lora::new("tests/fixtures/art/checkpoint");
    no_scale.scale = f32::NAN;
    let contradicted = megatron(|it| {
        it.tp = Some(1);
        it.flags = vec!["--tensor-model-parallel-size".into(), "2".into()];
    });
    let cases = [
        (Job::new(TRAINED, &out), "`Source::origin`"),
        (Job::new(DENSE, &taken), "`Target::force`"),
        (Job::new("tests/fixtures/quant/fp8-block", &out).then(int4(|_| {})), "`Quantize::requantize`"),
        (Job::new("tests/fixtures/slime/qwen3_next/hf", &out).to(megatron(|_| {})), "`trainer` slime"),
        (Job::new(DENSE, &out).to(megatron(|it| it.ep = Some(2))), "`Sharding::ep`"),
        (Job::new(DENSE, &out).to(contradicted), "`Sharding::tp` contradicts"),
        (job().then(int4(|_| {})).then(adapt()), "Adapt must come before Quantize"),
        (job().then(Step::Dequantize).then(int4(|_| {})), "both the steps"),
        (job().then(int4(|_| {})).to(megatron(|_| {})), "needs a Hugging Face folder"),
        (job().then(Step::Dequantize), "is not quantized"),
        (job().then(Step::Adapt(Vec::new())), "no adapter"),
        (job().then(Step::Adapt(vec![no_scale])), "NaN"),
        (job().then(int4(|it| it.group = Group::Columns(0))), "0 columns"),
        (job().then(int4(|it| it.group = Group::Columns(48))), "`Quantize::ignore`"),
        (job().then(int4(|it| it.method = Method::Gptq)), "`Quantize::calibration`"),
        (job().then(int4(|it| it.asymmetric = true)), "symmetric"),
        (job().then(Step::Quantize(Quantize::new(NumberFormat::Fp8(no_block)))), "sides must be from 1"),
        (job().to(megatron(|it| it.pp = Some(0))), "from 1 to"),
        (job().to(OutputFormat::Paddle { tp: 0, fleet: false }), "from 1 to"),
        (changed(|job| job.target.part = Some(Part { index: 2, count: 2 })), "no part 2 of 2"),
        (changed(|job| job.target.max_shard_size = 0), "0 bytes"),
        (changed(|job| job.target.folder = "".into()), "no name"),
    ];
    for (job, saying) in cases {
        let message = text(&job.run(&Context::default()).unwrap_err());
        assert!(message.contains(saying) && !message.contains(" --"), "{message}");
        assert!(!out.exists());
    }
}

#[test]
fn an_option_that_would_check_nothing_is_refused() {
    let changes: [fn(&mut Verify); 5] = [
        |it| it.max_kl = Some(0.1),
        |it| it.weight_tolerance = Some(f64::NAN),
        |it| it.seq_len = Some(0),
        |it| it.part = Some(Part { index: 0, count: 0 }),
        |it| (it.exact, it.weight_tolerance) = (true, Some(0.1)),
    ];
    let mut usual = Verify::new(DENSE).against(DENSE);
    usual.weights_only = true;
    assert!(usual.run(&Context::default()).unwrap().passed());
    for change in changes {
        let mut verify = usual.clone();
        change(&mut verify);
        assert!(verify.run(&Context::default()).is_err(), "{verify:?}");
    }
}

/// Answers each request on loopback as a model would to which all of 1,000 tokens are alike.
#[cfg(feature = "hub")]
fn indifferent_server() -> String {
    use std::io::{Read, Write};

    let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("http://{}", listener.local_addr().unwrap());
    let entries = vec![serde_json::json!({"id": 5, "logprob": -(1000f64.ln())}); 32];
    let reply =
        serde_json::json!({"data": [{"id": "flat"}], "choices": [{"logprobs": {"content": entries}}]});
    std::thread::spawn(move || {
        for mut stream in listener.incoming().flatten() {
            stream.read_exact(&mut [0]).unwrap();
            write!(stream, "HTTP/1.1 200 OK\r\nConnection: close\r\n\r\n{reply}").unwrap();
            stream.shutdown(std::net::Shutdown::Write).unwrap();
            stream.read_to_end(&mut Vec::new()).unwrap();
        }
    });
    url
}

#[test]
#[cfg(feature = "hub")]
fn a_server_with_another_model_is_a_result_and_options_for_weights_are_an_error() {
    let mut verify = Verify::new(DENSE).served_by(indifferent_server());
    let found = verify.run(&Context::default()).unwrap();
    assert!(!found.passed() && found.summary().starts_with("the server differs"), "{}", found.summary());
    assert_eq!(serde_json::to_value(&found).unwrap()["server"]["tokens"], 256);
    verify.tolerance = Some(30.0);
    assert!(verify.run(&Context::default()).unwrap().passed());
    verify.server_model = Some("other".into());
    assert!(text(&verify.run(&Context::default()).unwrap_err()).contains("it has flat"));
    let error = verify.against(DENSE).run(&Context::default()).unwrap_err();
    assert!(text(&error).starts_with("`Verify::server` compares log-probabilities"), "{error}");
}

#[test]
fn every_box_of_a_sharded_or_quantized_tensor_is_that_of_the_whole() {
    let mut trained = Source::from(TRAINED);
    trained.origin = Some(DENSE.into());
    let mut random = fastrand::Rng::with_seed(0);
    for source in
        [trained, "tests/fixtures/quant/int4-g32-all".into(), "tests/fixtures/quant/fp8-block".into()]
    {
        let model = Model::open_in(source, &Context::default()).unwrap();
        for (name, shape) in model.tensors().filter(|(_, shape)| shape.len() == 2) {
            let [rows, columns] = [shape[0], shape[1]].map(|size| {
                let start = random.usize(..=size);
                start..random.usize(start..=size)
            });
            let whole = model.read_f32(name).unwrap();
            let expected = rows.clone().flat_map(|row| &whole[row * shape[1]..][columns.clone()]);
            assert!(
                model.read_box_f32(name, &[rows, columns.clone()]).unwrap().iter().eq(expected),
                "{name}"
            );
            assert!(model.read_box(name, &[0..1, 0..shape[1] + 1]).is_err());
            assert!(model.read_box(name, &[0..1, 0..1, 0..1]).is_err());
        }
    }
}

/// A program written against the first release.
#[test]
fn the_released_interface_holds() -> zoo::Result<()> {
    let scratch = TempDir::new().unwrap();
    let original = Model::open_with_origin(TRAINED, DENSE)?;
    let mut options = MegatronOptions::default();
    (options.trainer, options.tp, options.pp, options.ep) = (Some(Trainer::Slime), 2, 2, 1);
    let Written { notes, .. } = original.write_megatron(scratch.path().join("megatron"), &options)?;
    assert!(notes.iter().any(|note| note.contains("only the weights are written")));
    Model::open(scratch.path().join("megatron"))?.write_hf(scratch.path().join("hf"))?;
    let digest = |folder: &Path| Digest::new(folder).run(&Context::default()).map(|list| list.model());
    assert_eq!(digest(&scratch.path().join("hf"))?, digest(DENSE.as_ref())?);

    Model::open("tests/fixtures/quant/fp8-block")?.write_hf(scratch.path().join("plain"))?;
    assert!(!fs::read_to_string(scratch.path().join("plain/config.json"))?.contains("quantization_config"));
    assert!(!original.write_hf(scratch.path().join("hf")).unwrap_err().is_damage());
    Ok(())
}
