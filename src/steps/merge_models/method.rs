//! The merge methods, and the parameters that each takes.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::error::{Error, Result, many_of};

/// Under mergekit's names.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub enum Method {
    Linear,
    Slerp,
    TaskArithmetic,
    Ties,
    DareLinear,
    DareTies,
    Della,
    DellaLinear,
    Breadcrumbs,
    BreadcrumbsTies,
    ModelStock,
    Ram,
    Passthrough,
}

pub const METHODS: [(&str, Method); 13] = [
    ("linear", Method::Linear),
    ("slerp", Method::Slerp),
    ("task_arithmetic", Method::TaskArithmetic),
    ("ties", Method::Ties),
    ("dare_linear", Method::DareLinear),
    ("dare_ties", Method::DareTies),
    ("della", Method::Della),
    ("della_linear", Method::DellaLinear),
    ("breadcrumbs", Method::Breadcrumbs),
    ("breadcrumbs_ties", Method::BreadcrumbsTies),
    ("model_stock", Method::ModelStock),
    ("ram", Method::Ram),
    ("passthrough", Method::Passthrough),
];

/// Whose meanings and defaults hold, where two tools have a method of one name.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Conventions {
    #[default]
    Mergekit,
    Paddle,
}

/// How a method chooses the elements to keep of each model's difference from the base.
#[derive(Clone, Copy, PartialEq)]
pub enum Choice {
    Largest,
    WithoutOutliers,
    AtRandom,
    ByRank,
}

/// The parameters that are true or false.
pub const SWITCHES: [&str; 5] = ["normalize", "rescale", "filter_wise", "count_votes", "int8_mask"];
pub const NUMBERS: [&str; 7] = ["weight", "density", "lambda", "gamma", "epsilon", "t", "scale"];

impl Method {
    pub fn choice(self) -> Option<Choice> {
        match self {
            Self::Ties => Some(Choice::Largest),
            Self::Breadcrumbs | Self::BreadcrumbsTies => Some(Choice::WithoutOutliers),
            Self::DareLinear | Self::DareTies => Some(Choice::AtRandom),
            Self::Della | Self::DellaLinear => Some(Choice::ByRank),
            _ => None,
        }
    }

    pub fn elects_signs(self) -> bool {
        matches!(self, Self::Ties | Self::DareTies | Self::Della | Self::BreadcrumbsTies)
    }

    /// Whether an element's result depends on that element alone, and so not on what counts as one tensor.
    pub fn is_elementwise(self) -> bool {
        matches!(self, Self::Linear | Self::TaskArithmetic | Self::Ram | Self::Passthrough)
    }

    pub fn is_in_paddle(self) -> bool {
        matches!(self, Self::Linear | Self::Slerp)
            || self.choice().is_some_and(|it| it != Choice::WithoutOutliers)
    }

    /// Whether a base is subtracted from the models, and is not just one of them.
    pub fn subtracts_base(self, conventions: Conventions) -> bool {
        conventions == Conventions::Paddle || !matches!(self, Self::Linear | Self::Slerp | Self::Passthrough)
    }

    /// The parameters that it reads, each with its default if it has one.
    pub fn parameters(self, conventions: Conventions) -> Vec<(&'static str, Option<f64>)> {
        let is_paddle = conventions == Conventions::Paddle;
        let switch = |is_on: bool| Some(f64::from(is_on || is_paddle));
        let mut all = match self {
            Self::Linear => return vec![("weight", None), ("normalize", Some(1.0))],
            Self::Slerp => return vec![("t", None)],
            Self::ModelStock => return vec![("filter_wise", Some(0.0))],
            Self::Ram => return vec![("epsilon", Some(1e-5))],
            Self::Passthrough => return vec![("scale", Some(1.0))],
            _ => vec![("weight", None), ("lambda", Some(1.0))],
        };
        all.push(("normalize", switch(matches!(self, Self::Ties | Self::Della))));
        all.extend(self.elects_signs().then_some(("count_votes", Some(0.0))));
        if let Some(choice) = self.choice() {
            all.push(("density", Some(if is_paddle { 0.7 } else { 1.0 })));
            all.push(("rescale", switch(matches!(choice, Choice::AtRandom | Choice::ByRank))));
            all.extend((choice == Choice::WithoutOutliers).then_some(("gamma", Some(0.01))));
            all.extend(
                (choice == Choice::ByRank).then_some(("epsilon", Some(if is_paddle { 0.14 } else { 0.15 }))),
            );
        }
        all
    }

    pub fn reads(self, parameter: &str) -> bool {
        self.parameters(Conventions::default()).iter().any(|(name, _)| *name == parameter)
    }
}

impl fmt::Display for Method {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        METHODS.iter().filter(|(_, method)| method == self).try_for_each(|(name, _)| f.write_str(name))
    }
}

impl From<Method> for String {
    fn from(method: Method) -> Self {
        method.to_string()
    }
}

impl TryFrom<String> for Method {
    type Error = Error;

    fn try_from(name: String) -> Result<Self> {
        let found = METHODS.iter().find(|(known, _)| *known == name).map(|(_, method)| *method);
        let others = || many_of(METHODS.map(|(name, _)| name));
        found.ok_or_else(|| {
            Error::new(format!("zoo does not implement the method {name:?}; it has {}", others()))
        })
    }
}
