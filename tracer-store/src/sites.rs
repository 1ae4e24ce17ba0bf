//! Places in a job's Python code. Each is stored once, and other rows refer to it.

use std::num::NonZeroU32;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

/// Stands, in a stack, for the frames beyond those that could be followed.
pub const CUT: &str = "[more frames]";

/// A row of `sites`, among those of its writer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct SiteId(pub NonZeroU32);

/// A Python stack, and what it tells.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Site {
    /// `file:line` of the frame that a user would look at, and its function.
    pub source_line: Option<Arc<str>>,
    pub function: Option<Arc<str>>,
    /// The modules that are being called, outermost first.
    pub layers: Vec<LayerCall>,
    pub activity: Option<Activity>,
    /// The function that is being compiled, as a frame.
    pub compiled: Option<Arc<str>>,
    /// Frames joined by `;`, outermost first.
    pub stack: Option<Arc<str>>,
}

/// An `nn.Module`.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Layer {
    /// The class of the outermost module that holds it.
    pub model: String,
    /// As that one's `named_modules()` gives it.
    #[serde(rename = "layer")]
    pub name: String,
    pub class: String,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct LayerCall {
    #[serde(flatten)]
    pub layer: Layer,
    /// How many frames of the stack come before the call.
    pub depth: usize,
}

/// The `sites.activity` column: work that is no part of the model.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Activity {
    Input,
    Checkpoint,
    Compilation,
}

/// Where a span comes from.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Provenance {
    pub site: Option<SiteId>,
    /// The operator that made the autograd node in which it runs.
    pub forward: Option<crate::rows::Serial>,
    pub is_backward: bool,
}

impl Layer {
    /// Its name, with its model's where that alone would say little.
    pub fn label(&self) -> String {
        label(&self.model, &self.name)
    }
}

/// As [`Layer::label`].
pub fn label(model: &str, name: &str) -> String {
    match name.chars().next() {
        None => model.to_owned(),
        Some('0'..='9' | '*') => format!("{model}.{name}"),
        Some(_) => name.to_owned(),
    }
}

impl Site {
    /// The classes of its layers, joined by `/`.
    pub fn module(&self) -> Option<String> {
        let classes: Vec<_> = self.layers.iter().map(|it| &*it.layer.class).collect();
        Some(classes.join("/")).filter(|it| !it.is_empty())
    }

    /// From the stored column. A damaged one has none.
    pub fn layers_from(json: &str) -> Vec<LayerCall> {
        serde_json::from_str(json).unwrap_or_default()
    }
}
