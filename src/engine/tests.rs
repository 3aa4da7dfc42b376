//! Runs of small plans, against the bytes that the plan spells out.

use std::collections::BTreeMap;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use fastrand::Rng;
use tempfile::TempDir;

use super::identity::identify;
use super::run::run_with;
use super::workers::Workers;
use super::*;
use crate::context::Progress;
use crate::error::{Result, ensure};
use crate::tensor::{CrcChecked, DType, Joint, JointOutput, Tensor};

type Files = BTreeMap<String, Vec<u8>>;

fn random(rng: &mut Rng, shape: &[usize]) -> Tensor {
    let mut bytes = vec![0; 2 * shape.iter().product::<usize>()];
    rng.fill(&mut bytes);
    Tensor::from_bytes(DType::U16, shape.to_vec(), bytes).unwrap()
}

/// Each tensor follows four bytes that get its CRC.
fn file(path: &str, tensors: &[Tensor]) -> PlannedFile {
    let mut file = PlannedFile { path: path.into(), spans: Vec::new() };
    for tensor in tensors {
        let crc_at = Some([file.size() + 1, file.size() + 7]);
        file.spans.push(Span::Bytes(b"<crc!><crc!>".to_vec().into()));
        file.spans.push(Span::Tensor { name: path.into(), tensor: tensor.clone(), crc_at });
    }
    file
}

fn mixed_plan() -> Plan {
    let mut rng = Rng::with_seed(1);
    let input = random(&mut rng, &[301, 200]);
    let outputs =
        [200, 1].map(|width| JointOutput { dtype: DType::U16, shape: vec![301, width], band_rows: 8 });
    let joint = Joint::tensors(vec![input.clone()], outputs.into(), move |bands, outs| {
        input.fill_flat(bands.start * 1600, outs[0])?;
        input.slice(1, 7..8)?.fill_flat(bands.start * 8, outs[1])
    });
    let small: Vec<_> = (0..20).map(|length| random(&mut rng, &[length, 700])).collect();
    let transposed = random(&mut rng, &[130, 257]).permute(&[1, 0]).unwrap();
    let files = vec![
        file("model.safetensors", &[joint[0].clone(), transposed, random(&mut rng, &[])]),
        file("a folder/é", &[&small[..], &joint[1..]].concat()),
        file("several pieces", &[Tensor::concat(vec![random(&mut rng, &[99_991]); 50], 0).unwrap()]),
        PlannedFile::bytes("empty", Vec::new()),
    ];
    Plan { files }
}

fn expected(plan: &Plan) -> Files {
    let content = |file: &PlannedFile| {
        let mut content = Vec::new();
        for span in &file.spans {
            match span {
                Span::Bytes(_) | Span::Packed(_) => content.extend(span.own_bytes().unwrap().unwrap()),
                Span::Gap(length) => content.resize(content.len() + *length as usize, 0),
                Span::Tensor { tensor, crc_at, .. } => {
                    let bytes = tensor.to_bytes().unwrap();
                    for &at in crc_at.iter().flatten() {
                        content[at as usize..][..4].copy_from_slice(&crc32fast::hash(&bytes).to_le_bytes());
                    }
                    content.extend_from_slice(&bytes);
                }
            }
        }
        (file.path.clone(), content)
    };
    plan.files.iter().map(content).collect()
}

struct Place(TempDir);

impl Place {
    fn new() -> Self {
        Self(TempDir::new().unwrap())
    }

    fn out(&self) -> PathBuf {
        self.0.path().join("out")
    }

    fn run_part(&self, plan: &Plan, part: Part, workers: Workers, progress: &Progress) -> Result<Outcome> {
        let options = RunOptions { sync: false, part, job: String::new() };
        run_with(
            workers,
            plan,
            &Destination::new(&self.out(), true, &[], &crate::format::replace::ModelFiles)?,
            &options,
            progress,
        )
    }

    fn part(&self, plan: &Plan, index: usize, count: usize) -> Result<Outcome> {
        self.run_part(plan, Part { index, count }, Workers::new(1, 1 << 20), &|_, _| {})
    }

    fn assert_holds_only(&self, files: &Files) {
        assert_eq!(fs::read_dir(self.0.path()).unwrap().count(), 1);
        self.assert_holds(files);
    }

    fn assert_holds(&self, files: &Files) {
        files
            .iter()
            .for_each(|(path, bytes)| assert!(fs::read(self.out().join(path)).unwrap() == *bytes, "{path}"));
    }
}

#[test]
fn bytes_depend_on_neither_threads_nor_budget_nor_parts() {
    let plan = mixed_plan();
    let (files, mut rng) = (expected(&plan), Rng::with_seed(2));
    for (threads, budget, count) in [(1, 1 << 30, 1), (7, 1 << 30, 1), (2, 10_000, 3), (3, 8 << 20, 40)] {
        let (place, mut order) = (Place::new(), Vec::from_iter(0..count));
        rng.shuffle(&mut order);
        for (turn, index) in (1..).zip(order) {
            assert!(!place.out().exists());
            let outcome =
                place.run_part(&plan, Part { index, count }, Workers::new(threads, budget), &|_, _| {});
            assert_eq!(outcome.unwrap().parts_done, turn);
        }
        place.assert_holds_only(&files);
    }
}

#[test]
fn a_part_takes_no_room_for_another() {
    let plan = Plan { files: vec![file("f", &[Tensor::zeros(DType::U8, vec![32 << 20])])] };
    let place = Place::new();
    let written = place.part(&plan, 1, 4).unwrap().written;
    let out = work::root_of(&place.out()).join(format!("job-{}/out/f", identify(&plan, "")));
    assert!(out.metadata().unwrap().blocks() * 512 < 2 * written);
}

#[test]
fn of_parts_that_run_at_once_exactly_one_commits() {
    let (plan, place) = (&mixed_plan(), &Place::new());
    let committed = std::thread::scope(|scope| {
        let runs: Vec<_> = (0..8).map(|index| scope.spawn(move || place.part(plan, index, 8))).collect();
        runs.into_iter().map(|run| usize::from(run.join().unwrap().unwrap().committed)).sum::<usize>()
    });
    assert_eq!(committed, 1);
    place.assert_holds_only(&expected(plan));
}

#[test]
fn work_is_reused_for_the_same_plan_only() {
    let (mut plan, place) = (mixed_plan(), Place::new());
    let first = place.part(&plan, 0, 2).unwrap();
    assert_eq!(place.part(&plan, 0, 1).unwrap().reused, first.written);
    let before = expected(&plan);
    place.assert_holds_only(&before);

    place.part(&plan, 0, 2).unwrap();
    place.assert_holds(&before);
    plan.files[2] = file("several pieces", &[Tensor::zeros(DType::U16, vec![50 * 99_991])]);
    let changed = place.part(&plan, 0, 1).unwrap();
    assert!(changed.discarded && changed.reused == 0);
    place.assert_holds_only(&expected(&plan));
}

#[test]
fn a_job_is_told_by_its_recipes_and_settings() {
    let square = random(&mut Rng::with_seed(3), &[4, 4]);
    let name = |tensor: Result<Tensor>, settings| {
        identify(&Plan { files: vec![file("f", &[tensor.unwrap()])] }, settings)
    };
    let names = [
        name(Ok(square.clone()), ""),
        name(Ok(square.clone()), "--scale 2"),
        name(square.permute(&[1, 0]), ""),
        name(square.slice(1, 0..2), ""),
        name(square.slice(1, 2..4), ""),
        name(Ok(random(&mut Rng::with_seed(4), &[4, 4])), ""),
    ];
    assert_eq!(names.iter().collect::<std::collections::BTreeSet<_>>().len(), names.len());
    assert_eq!(names[0], name(Ok(random(&mut Rng::with_seed(3), &[4, 4])), ""));
}

#[test]
fn a_second_run_is_turned_away_unless_it_has_other_pieces() {
    let (plan, other, place) = (mixed_plan(), Plan::default(), Place::new());
    let checked = AtomicUsize::new(0);
    let meanwhile = |_, _| {
        if checked.fetch_add(1, Relaxed) == 0 {
            for (plan, index, count) in [(&plan, 0, 2), (&plan, 0, 1), (&plan, 1, 4), (&other, 1, 2)] {
                assert!(place.part(plan, index, count).unwrap_err().to_string().contains("another run"));
            }
            assert!(!place.part(&plan, 1, 2).unwrap().committed);
        }
    };
    place.run_part(&plan, Part { index: 0, count: 2 }, Workers::new(1, 1 << 20), &meanwhile).unwrap();
    place.assert_holds_only(&expected(&plan));
}

#[test]
fn a_failure_leaves_the_earlier_output_and_nothing_else() {
    let (mut plan, place) = (mixed_plan(), Place::new());
    place.part(&plan, 0, 1).unwrap();
    let before = expected(&plan);
    let failing = Tensor::computed(DType::U8, vec![1 << 20], Vec::new(), |region, _| {
        ensure!(region.start[0] == 0, "a NaN");
        Ok(())
    });
    plan.files.push(file("last", &[failing]));
    assert_eq!(place.part(&plan, 0, 1).unwrap_err().to_string(), "last: a NaN");
    place.assert_holds_only(&before);
}

#[test]
fn a_resumed_run_finishes_the_checks_that_were_begun() {
    let plan = || {
        let corrupt = CrcChecked::new(Arc::new(vec![1; 2000]), 0..2000, 123, "a chunk");
        let half = Tensor::stored(corrupt, 0, DType::U8, vec![1000]).unwrap();
        Plan { files: vec![file("f", &[half, Tensor::zeros(DType::U8, vec![1000])])] }
    };
    let place = Place::new();
    assert!(place.part(&plan(), 0, 2).unwrap_err().to_string().contains("bad CRC"));
    assert!(place.part(&plan(), 0, 1).unwrap_err().to_string().contains("bad CRC"));
    assert_eq!(fs::read_dir(place.0.path()).unwrap().count(), 0);
}

#[test]
fn a_crash_between_any_two_renames_is_recovered() {
    let plan = Plan { files: vec![file("model.safetensors", &[random(&mut Rng::with_seed(5), &[9])])] };
    let earlier = Plan { files: vec![PlannedFile::bytes("model.safetensors", b"earlier".into())] };
    let rename = |from: &Path, to: &Path| fs::rename(from, to).unwrap();
    for (taken, crash) in ["noted", "staged", "set aside", "renamed", "exchanged"].iter().enumerate() {
        for next in [&plan, &earlier] {
            let place = Place::new();
            place.part(&earlier, 0, 1).unwrap();
            assert_eq!(place.part(&plan, 0, 2).unwrap().written, 18);
            let (root, job) = (work::root_of(&place.out()), format!("job-{}", identify(&plan, "")));
            let (out, whole) = (root.join(&job).join("out"), root.join(&job).join("whole"));
            fs::write(out.join("model.safetensors"), &expected(&plan)["model.safetensors"]).unwrap();
            fs::write(root.join("commit"), format!("{job} {}", out.metadata().unwrap().ino())).unwrap();
            let steps = [
                (&out, &whole),
                (&place.out(), &root.join("earlier")),
                (&whole, &place.out()),
                (&root.join("earlier"), &whole),
            ];
            steps[..taken].iter().for_each(|(from, to)| rename(from, to));

            let outcome = place.part(next, 0, 1).unwrap();
            assert!(outcome.committed && outcome.written == 0, "{crash}");
            place.assert_holds_only(&expected(next));
        }
    }
}

#[test]
fn shares_are_balanced_and_leave_nothing_out() {
    let mut rng = Rng::with_seed(6);
    let sizes: Vec<u64> = (0..1000).map(|_| rng.u64(..100)).collect();
    for count in [1, 2, 7, 512, 3000] {
        let shares: Vec<_> = (0..count).map(|index| Part { index, count }.share(&sizes)).collect();
        assert!(shares.iter().cloned().flatten().eq(0..sizes.len()));
        let even = sizes.iter().sum::<u64>() / count as u64;
        assert!(shares.into_iter().all(|share| sizes[share].iter().sum::<u64>().abs_diff(even) <= 100));
    }
}

/// A tile is made in the file's own pages, which are gone by then: for a store, and for a read into them.
#[test]
fn a_file_that_is_truncated_under_its_map_is_an_error() {
    for by_read in [false, true] {
        let (place, hit) = (Place::new(), Arc::new(AtomicUsize::new(0)));
        let (folder, seen) = (place.0.path().to_owned(), hit.clone());
        let tensor = Tensor::computed(DType::U8, vec![64 << 20], Vec::new(), move |_, out| {
            std::thread::sleep(std::time::Duration::from_millis(2));
            if let Some(file) = file_mapped_at(out.as_ptr().addr()).filter(|file| file.starts_with(&folder)) {
                seen.fetch_add(1, Relaxed);
                fs::File::options().write(true).open(file)?.set_len(0)?;
            }
            match by_read {
                true => std::io::Read::read_exact(&mut fs::File::open("/dev/zero")?, out)?,
                false => out.fill(1),
            }
            Ok(())
        });
        let plan = Plan { files: vec![file("model.safetensors", &[tensor])] };
        let outcome = place.run_part(&plan, Part::WHOLE, Workers::new(4, 64 << 20), &|_, _| {});
        if hit.load(Relaxed) == 0 {
            return eprintln!("skipped: the temporary folder is not on ext4 with huge pages");
        }
        let error = outcome.unwrap_err().to_string();
        assert!(error.contains("it was truncated, or its disk has failed"), "{error}");
        assert!(!place.out().exists());
    }
}

/// Later writes make the file grow again, up to its full length.
#[test]
fn a_file_that_is_truncated_between_writes_is_never_committed() {
    let place = Place::new();
    let (work, tiles) = (place.0.path().join(".out.zoo-work"), AtomicUsize::new(0));
    let tensor = Tensor::computed(DType::U8, vec![2 << 20], Vec::new(), move |_, out| {
        if tiles.fetch_add(1, Relaxed) == 2 {
            let job = fs::read_dir(&work)?.flatten().find(|entry| entry.path().is_dir()).unwrap();
            fs::File::options().write(true).open(job.path().join("out/model.safetensors"))?.set_len(0)?;
        }
        out.fill(1);
        Ok(())
    });
    let plan = Plan { files: vec![file("model.safetensors", &[tensor])] };
    let run = || place.run_part(&plan, Part::WHOLE, Workers::new(1, 64 << 20), &|_, _| {});
    assert!(run().unwrap_err().to_string().contains("it was truncated"));
    run().unwrap();
    place.assert_holds_only(&expected(&plan));
}

fn file_mapped_at(address: usize) -> Option<PathBuf> {
    fs::read_to_string("/proc/self/maps").unwrap().lines().find_map(|line| {
        let (start, end) = line.split_once(' ')?.0.split_once('-')?;
        let [start, end] = [start, end].map(|hex| usize::from_str_radix(hex, 16).unwrap());
        (start..end).contains(&address).then(|| Some(line[line.find('/')?..].into()))?
    })
}
