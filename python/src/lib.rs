//! `zoo._native`: the library's calls for `python/zoo`, which is the module that users see.
//!
//! Requests and results cross as JSON, and tensors as addresses. `python/zoo/_native.pyi` has the types.

mod memory;
mod work;

use std::ffi::OsString;
use std::path::PathBuf;

use pyo3::prelude::*;
use serde_json::json;
use zoo::job::Delta;
use zoo::{Digest, Job, Verify, live};

use self::work::{Resources, raise, run};

/// Runs a command line, and gives its exit status.
#[pyfunction]
fn main(py: Python<'_>, words: Vec<OsString>) -> u8 {
    py.detach(|| zoo::cli::main_with(words))
}

#[pyfunction]
fn run_job(py: Python<'_>, job: &str, dry_run: bool, resources: Resources) -> PyResult<String> {
    run(py, resources, |context| {
        let job: Job = serde_json::from_str(job)?;
        Ok(serde_json::to_string(&if dry_run { job.dry_run(context) } else { job.run(context) }?)?)
    })
}

#[pyfunction]
fn make_delta(py: Python<'_>, delta: &str, resources: Resources) -> PyResult<String> {
    run(py, resources, |context| {
        Ok(serde_json::to_string(&serde_json::from_str::<Delta>(delta)?.run(context)?)?)
    })
}

#[pyfunction]
fn verify(py: Python<'_>, request: &str, resources: Resources) -> PyResult<String> {
    run(py, resources, |context| {
        Ok(serde_json::to_string(&serde_json::from_str::<Verify>(request)?.run(context)?)?)
    })
}

/// The list as JSON, and as a file has it.
#[pyfunction]
fn digest(py: Python<'_>, request: &str, resources: Resources) -> PyResult<(String, String)> {
    run(py, resources, |context| {
        let list = serde_json::from_str::<Digest>(request)?.run(context)?;
        Ok((serde_json::to_string(&list)?, list.to_string()))
    })
}

#[pyfunction]
fn check_digest(py: Python<'_>, request: &str, file: PathBuf, resources: Resources) -> PyResult<String> {
    run(py, resources, |context| {
        let found = serde_json::from_str::<Digest>(request)?.check(file, context)?;
        Ok(json!([found.passed(), found]).to_string())
    })
}

#[pyclass(frozen)]
struct Lazy(live::Lazy);

#[pymethods]
impl Lazy {
    #[getter]
    fn dtype(&self) -> &'static str {
        self.0.dtype()
    }

    #[getter]
    fn shape(&self) -> Vec<usize> {
        self.0.shape().into()
    }

    fn crop(&self, bounds: Vec<(usize, usize)>) -> PyResult<Self> {
        self.0.crop(&bounds).map(Self).map_err(raise)
    }

    fn cast(&self, dtype: &str) -> PyResult<Self> {
        self.0.cast(dtype).map(Self).map_err(raise)
    }
}

#[pyclass(frozen)]
struct Model(live::Model);

#[pymethods]
impl Model {
    #[new]
    fn open(py: Python<'_>, source: &str) -> PyResult<Self> {
        run(py, Resources::default(), |context| live::Model::open(&serde_json::from_str(source)?, context))
            .map(Self)
    }

    fn config(&self) -> (&[u8], Option<String>) {
        self.0.config()
    }

    fn warnings(&self) -> Vec<String> {
        self.0.warnings().into()
    }

    fn tensors(&self) -> Vec<(&String, Lazy)> {
        self.0.tensors().map(|(name, lazy)| (name, Lazy(lazy))).collect()
    }
}

#[pyclass(frozen)]
struct Layout(live::Layout);

#[pymethods]
impl Layout {
    #[new]
    fn new(py: Python<'_>, model: &Model, sharding: &str, virtual_stages: usize) -> PyResult<Self> {
        run(py, Resources::default(), |context| {
            live::Layout::new(&model.0, serde_json::from_str(sharding)?, virtual_stages, context).map(Self)
        })
    }

    fn describe(&self) -> String {
        self.0.describe().to_string()
    }

    fn rank(&self, py: Python<'_>, position: &str) -> PyResult<Vec<(Vec<String>, String, Lazy)>> {
        let tensors = py.detach(|| self.0.rank(position)).map_err(raise)?;
        Ok(tensors.into_iter().map(|(names, global, lazy)| (names, global, Lazy(lazy))).collect())
    }

    fn pieces(&self, py: Python<'_>, position: &str, split_experts: bool) -> PyResult<String> {
        py.detach(|| self.0.pieces(position, split_experts)).map_err(raise)
    }

    fn routes(&self, py: Python<'_>, quantizer: Option<&Quantizer>, split_experts: bool) -> PyResult<String> {
        py.detach(|| self.0.routes(quantizer.map(|it| &it.0), split_experts)).map_err(raise)
    }
}

#[pyclass(frozen)]
struct Quantizer(live::Quantizer);

#[pymethods]
impl Quantizer {
    #[new]
    fn new(py: Python<'_>, model: &Model, options: &str) -> PyResult<Self> {
        run(py, Resources::default(), |context| live::Quantizer::new(&model.0, options, context)).map(Self)
    }

    fn sets(&self) -> (Vec<Vec<&str>>, Vec<String>) {
        let (sets, warnings) = self.0.sets();
        (sets, warnings.into())
    }

    fn describe(&self, name: &str) -> PyResult<String> {
        self.0.describe(name).map(|description| description.to_string()).map_err(raise)
    }
}

#[pyclass(frozen)]
struct GpuEncoders(live::GpuEncoders);

#[pymethods]
impl GpuEncoders {
    #[new]
    fn open(py: Python<'_>, ordinal: usize, dtype: &str) -> PyResult<Self> {
        py.detach(|| live::GpuEncoders::open(ordinal, dtype)).map(Self).map_err(raise)
    }
}

#[pymodule]
mod _native {
    use pyo3::prelude::*;

    #[pymodule_export]
    use super::memory::{encode, fill, launch};
    #[pymodule_export]
    use super::{
        GpuEncoders, Layout, Lazy, Model, Quantizer, check_digest, digest, main, make_delta, run_job, verify,
    };

    #[pymodule_init]
    fn init(module: &Bound<'_, PyModule>) -> PyResult<()> {
        zoo::live::spell_as_keywords();
        module.add("VERSION", env!("CARGO_PKG_VERSION"))
    }
}
