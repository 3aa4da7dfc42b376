//! What a kernel's declaration asks of a launch, and the check that a launch gives it.
//!
//! ```text
//! KERNEL gate(Element* x COUNT(count), const Element* gates COUNT(count / spread), Index count, int spread)
//!     REQUIRES(count % spread == 0) {
//! ```
//!
//! `COUNT` is how many elements the kernel may touch through a pointer, and `REQUIRES` lists what else it
//! relies on. They are formulas in C, of the integer parameters, the macros, `gridDim` and `blockDim`.
//! `picks.max` is the largest index in the table `picks`. The compiler sees none of this.

use crate::error::{AddContext, Result, ensure};

/// An argument, as far as the check needs to know it. A table's `kind` is its type in the kernel.
#[derive(Clone, Copy)]
pub enum Value {
    Integer(usize),
    Float,
    Null,
    Buffer { bytes: usize },
    Table { kind: &'static str, count: usize, max: usize },
}

pub struct Signature {
    pub name: &'static str,
    parameters: Vec<Parameter>,
    conditions: Vec<Formula>,
}

struct Parameter {
    name: &'static str,
    /// The type, such as `const float*`.
    kind: String,
    /// For a pointer.
    count: Option<Formula>,
    nullable: bool,
}

impl Signature {
    /// Those of all kernels in a source.
    pub fn all_in(source: &'static str) -> Result<Vec<Self>> {
        let parse = |text| Self::parse(text).with_context(|| format!("cannot read the kernel {text:.60}"));
        source.split("\nKERNEL ").skip(1).map(parse).collect()
    }

    fn parse(text: &'static str) -> Option<Self> {
        let (mut head, _body) = text.split_once('{')?;
        if head.starts_with("__launch_bounds__") {
            head = head.split_once(')')?.1;
        }
        let (head, conditions) = head.split_once("REQUIRES(").unwrap_or((head, ")"));
        let (name, parameters) = head.split_once('(')?;
        let items = |list: &'static str| Some(list.trim_end().strip_suffix(')')?.split_terminator(','));
        Some(Self {
            name: name.trim(),
            parameters: items(parameters)?.map(Parameter::parse).collect::<Option<_>>()?,
            conditions: items(conditions)?.map(Formula::new).collect(),
        })
    }

    /// `constants` are the macros and the sizes of the grid.
    pub fn check(&self, values: &[Value], constants: &[(&str, usize)]) -> Result<()> {
        let wanted = self.parameters.len();
        ensure!(values.len() == wanted, "it takes {wanted} arguments, not {}", values.len());
        let arguments = || self.parameters.iter().zip(values);
        let lookup = |word: &str| {
            let (name, is_max) = word.strip_suffix(".max").map_or((word, false), |name| (name, true));
            match arguments().find(|(parameter, _)| parameter.name == name) {
                Some((_, &Value::Integer(number))) if !is_max => Some(number),
                Some((_, &Value::Table { max, .. })) if is_max => Some(max),
                Some((_, Value::Null)) if is_max => Some(0),
                _ => constants.iter().find(|constant| constant.0 == word).map(|constant| constant.1),
            }
        };
        for condition in &self.conditions {
            ensure!(condition.value(&lookup) == Some(1), "it requires {}", condition.0.join(" "));
        }
        for (parameter, &value) in arguments() {
            let Parameter { name, kind, .. } = parameter;
            ensure!(parameter.accepts(value, &lookup), "the argument for `{kind} {name}` does not fit");
        }
        Ok(())
    }
}

impl Parameter {
    fn parse(text: &'static str) -> Option<Self> {
        let (declaration, count) = text.split_once("COUNT").unzip();
        let mut words: Vec<&str> = declaration.unwrap_or(text).split_whitespace().collect();
        words.retain(|&word| word != "__restrict__");
        let (name, kind) = (words.pop()?, words.join(" "));
        let nullable = text.contains("COUNT_OR_NULL");
        let count = count.map(|count| Formula::new(count.trim_start_matches("_OR_NULL")));
        (kind.ends_with('*') == count.is_some()).then_some(Self { name, kind, count, nullable })
    }

    fn accepts(&self, value: Value, lookup: &Lookup) -> bool {
        let available = match value {
            Value::Integer(number) if self.kind == "int" => return i32::try_from(number).is_ok(),
            Value::Integer(number) => return self.kind == "Index" && i64::try_from(number).is_ok(),
            Value::Float => return self.kind == "float",
            Value::Null => Some(if self.nullable { usize::MAX } else { 0 }),
            Value::Buffer { bytes } => self.element_bytes(lookup).map(|size| bytes / size),
            Value::Table { kind, count, .. } => (kind == self.kind).then_some(count),
        };
        let needed = self.count.as_ref().and_then(|count| count.value(lookup));
        needed.zip(available).is_some_and(|(needed, available)| needed <= available)
    }

    /// By the typedefs of `matrix.cuh` and `quantize.cu`.
    fn element_bytes(&self, lookup: &Lookup) -> Option<usize> {
        match self.kind.trim_start_matches("const ") {
            "unsigned char*" => Some(1),
            "Half*" => Some(2),
            "Element*" | "Weight*" if lookup("BF16")? != 0 => Some(2),
            "Weight*" if lookup("F16")? != 0 => Some(2),
            "Element*" | "Weight*" | "float*" | "unsigned*" => Some(4),
            _ => None,
        }
    }
}

type Lookup<'a> = dyn Fn(&str) -> Option<usize> + 'a;

/// The words of a formula, in which operators stand between spaces.
struct Formula(Vec<String>);

/// From the loosest to the tightest.
const OPERATORS: [&[&str]; 3] = [&["<", "<=", "=="], &["+", "-"], &["*", "/", "%"]];

impl Formula {
    fn new(text: &str) -> Self {
        Self(text.replace('(', " ( ").replace(')', " ) ").split_whitespace().map(String::from).collect())
    }

    /// Nothing for an unknown name, an overflow or a division by zero.
    fn value(&self, lookup: &Lookup) -> Option<usize> {
        let mut words = &self.0[..];
        evaluate(&mut words, &OPERATORS, lookup).filter(|_| words.is_empty())
    }
}

/// Takes from `words` as much as these levels of operators join.
fn evaluate(words: &mut &[String], levels: &[&[&str]], lookup: &Lookup) -> Option<usize> {
    let Some((operators, tighter)) = levels.split_first() else {
        let word = words.split_off_first()?;
        if word != "(" {
            return word.parse().ok().or_else(|| lookup(word));
        }
        let inner = evaluate(words, &OPERATORS, lookup)?;
        return (words.split_off_first()? == ")").then_some(inner);
    };
    let mut left = evaluate(words, tighter, lookup)?;
    while words.first().is_some_and(|word| operators.contains(&word.as_str())) {
        let operator = words.split_off_first()?;
        let right = evaluate(words, tighter, lookup)?;
        left = match operator.as_str() {
            "<" => (left < right).into(),
            "<=" => (left <= right).into(),
            "==" => (left == right).into(),
            "+" => left.checked_add(right)?,
            "-" => left.checked_sub(right)?,
            "*" => left.checked_mul(right)?,
            "/" => left.checked_div(right)?,
            _ => left.checked_rem(right)?,
        };
    }
    Some(left)
}
