//! What a Python stack tells: the line that a user would look at, the layers, and the activity.

use std::sync::Arc;

use tracer_store::sites::{Activity, Layer, LayerCall, Site};

/// How torch.profiler names the call of a module. Its class and a count follow: `Linear_3`.
pub const MODULE_SPAN: &str = "nn.Module: ";

/// Whose code a frame runs. A site's line is the innermost of the highest that it has.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
enum Owner {
    /// The standard library's, or a compiler's.
    #[default]
    Python,
    Torch,
    Package,
    User,
}

/// torch.profiler cuts `sys.path` off a file's name, so these must be known by name.
const STANDARD: &str = "_collections_abc abc asyncio collections concurrent contextlib copy \
    dataclasses enum functools importlib inspect json logging multiprocessing os pathlib queue \
    random re runpy selectors socket subprocess threading typing warnings weakref";
const PACKAGES: &str = "PIL datasets numpy pandas scipy tokenizers torchvision tqdm";
/// They run the job's loop or fetch its data, so the user's line that started them says little.
const LOOPS: [&str; 6] = [
    "transformers/trainer",
    "lightning/pytorch/",
    "pytorch_lightning/",
    "vllm/v1/",
    "sglang/srt/",
    "torch/utils/data/_utils/fetch.py",
];

#[derive(Clone, Debug)]
pub struct Frame {
    /// As a stack shows it: `function (file:line)`.
    pub text: Arc<str>,
    /// `file:line` and the function, unless it is a built-in function or is unknown.
    place: Option<(Arc<str>, Arc<str>)>,
    owner: Owner,
    runs_loop: bool,
    pub activity: Option<Activity>,
}

impl Frame {
    pub fn new(function: &str, file: &str, line: i32) -> Self {
        let line = format!("{file}:{line}");
        Self {
            owner: owner_of(file),
            runs_loop: LOOPS.iter().any(|it| file.contains(it)),
            activity: activity_of(function, file),
            place: Some((line.as_str().into(), function.into())),
            ..Self::without_place(&format!("{function} ({line})"))
        }
    }

    pub fn without_place(text: &str) -> Self {
        Self {
            // A stack has `;` between its frames, and so none in them.
            text: text.replace(';', ",").into(),
            place: None,
            owner: Owner::Python,
            runs_loop: false,
            activity: None,
        }
    }

    /// From a name such as `file(line): function`.
    pub fn of_span(name: &str) -> Self {
        match parse_span(name) {
            Some((function, file, line)) => Self::new(function, file, line),
            None => Self::without_place(name),
        }
    }
}

/// The function, the file and the line in the name of a span of torch.profiler's.
pub fn parse_span(name: &str) -> Option<(&str, &str, i32)> {
    let (place, function) = name.split_once("): ")?;
    let (file, line) = place.rsplit_once('(')?;
    Some((function, file, line.parse().ok()?))
}

fn owner_of(file: &str) -> Owner {
    let (folder, name) = file.rsplit_once('/').unwrap_or(("", file));
    let top = file.split(['/', '.']).next().unwrap_or_default();
    let is_in = |list: &str| list.split(' ').any(|it| it == top);
    // Inductor names its files by a hash, in a folder of two of its letters.
    let is_generated = name.len() > 50 && name.get(1..3) == folder.rsplit('/').next();
    match file.rsplit_once("-packages/") {
        _ if is_generated || file.starts_with("<eval_with_key") => Owner::Python,
        Some((_, inner)) if inner.starts_with("torch/") => Owner::Torch,
        Some(_) => Owner::Package,
        None if top == "torch" => Owner::Torch,
        None if is_in(PACKAGES) => Owner::Package,
        None if is_in(STANDARD) || file.starts_with("<frozen") => Owner::Python,
        None if file.contains("/lib/python3") || file.contains("/lib64/python3") => Owner::Python,
        None => Owner::User,
    }
}

fn activity_of(function: &str, file: &str) -> Option<Activity> {
    let function = function.rsplit('.').next().unwrap_or_default();
    let (_, in_torch) = file.rsplit_once("torch/").unwrap_or_default();
    match (in_torch, function) {
        ("_dynamo/convert_frame.py", "_compile")
        | ("_inductor/compile_fx.py", "compile_fx_inner") => Some(Activity::Compilation),
        ("serialization.py", "save")
        | (_, "save_checkpoint" | "_save_checkpoint" | "save_pretrained")
        | ("distributed/checkpoint/state_dict_saver.py", _) => Some(Activity::Checkpoint),
        (_, "save_file") if file.contains("safetensors/") => Some(Activity::Checkpoint),
        ("utils/data/dataloader.py" | "utils/data/_utils/worker.py", _) => Some(Activity::Input),
        _ => None,
    }
}

/// The state of the choice of a line, on the way into a stack.
#[derive(Clone, Copy, Default)]
pub struct Choice {
    best: Owner,
    activity: Option<Activity>,
}

impl Choice {
    /// What a compiler runs is none of the job's own doing.
    pub fn is_final(self) -> bool {
        self.activity == Some(Activity::Compilation)
    }

    /// Returns whether the frame gives the line, and whether it gives the activity.
    pub fn offer(&mut self, frame: &Frame) -> (bool, bool) {
        if frame.runs_loop {
            self.enter_layer();
        }
        let is_line = frame.place.is_some() && frame.owner >= self.best;
        if is_line {
            self.best = frame.owner;
        }
        let is_activity = self.activity.is_none() && frame.activity.is_some();
        self.activity = self.activity.or(frame.activity);
        (is_line, is_activity)
    }

    /// A layer's own line says more than the user's call of the whole model.
    pub fn enter_layer(&mut self) {
        self.best = self.best.min(Owner::Package);
    }
}

/// Takes a stack's frames and layers, outermost first.
#[derive(Default)]
pub struct SiteBuilder {
    site: Site,
    frames: Vec<Arc<str>>,
    choice: Choice,
}

impl SiteBuilder {
    pub fn is_final(&self) -> bool {
        self.choice.is_final()
    }

    pub fn frame(&mut self, frame: &Frame) {
        self.frames.push(Arc::clone(&frame.text));
        if !self.is_final() && self.choice.offer(frame).0 {
            (self.site.source_line, self.site.function) = frame.place.clone().unzip();
        }
    }

    pub fn layer(&mut self, layer: Layer) {
        if !self.is_final() {
            self.choice.enter_layer();
            let depth = self.frames.len();
            self.site.layers.push(LayerCall { layer, depth });
        }
    }

    pub fn compiles(&mut self, function: &Frame) {
        self.site.compiled = Some(Arc::clone(&function.text));
    }

    pub fn finish(self) -> Site {
        Site {
            activity: self.choice.activity,
            stack: (!self.frames.is_empty()).then(|| self.frames.join(";").into()),
            ..self.site
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const TORCH: &str = "/env/lib/python3.11/site-packages/torch/nn/modules/linear.py";
    const GPT2: &str = "/env/lib/python3.11/site-packages/transformers/models/gpt2.py";
    const TRAINER: &str = "/env/lib/python3.11/site-packages/transformers/trainer.py";

    /// `layer` stands for the call of a module, and `function@file` names the function.
    fn site(stack: &[&str]) -> Site {
        let mut builder = SiteBuilder::default();
        for &file in stack {
            let (function, file) = file.split_once('@').unwrap_or(("f", file));
            match file {
                "layer" => builder.layer(Layer {
                    model: "Net".into(),
                    name: "".into(),
                    class: "Net".into(),
                }),
                _ => builder.frame(&Frame::new(function, file, 1)),
            }
        }
        builder.finish()
    }

    #[test]
    fn the_line_is_the_one_that_a_user_would_look_at() {
        let generated = format!("/tmp/cache/ab/cab{}.py", "x".repeat(49));
        let numpy = "/env/lib/python3.11/site-packages/numpy/core.py";
        for (stack, file) in [
            (&["/a/train.py", numpy][..], "/a/train.py"),
            (
                &["/a/train.py", "/usr/lib/python3.11/json/encoder.py"],
                "/a/train.py",
            ),
            (&["/a/train.py", "layer", TORCH], "/a/train.py"),
            (&["/a/train.py", "layer", GPT2, "layer", TORCH], GPT2),
            (
                &["/a/train.py", "layer", GPT2, "/a/hook.py", numpy],
                "/a/hook.py",
            ),
            (&["/a/train.py", TRAINER, TORCH], TRAINER),
            (&["/a/model.py", TORCH, &generated], "/a/model.py"),
            (
                &["train.py", "src/data.py", "copy.py", "torch/_tensor.py"],
                "src/data.py",
            ),
        ] {
            assert_eq!(
                site(stack).source_line,
                Some(format!("{file}:1").into()),
                "{stack:?}"
            );
        }
    }

    #[test]
    fn a_compilation_belongs_to_the_line_that_set_it_off() {
        let found = site(&[
            "/a/train.py",
            "_compile@torch/_dynamo/convert_frame.py",
            "layer",
            "/a/b.py",
        ]);
        assert_eq!(found.source_line.as_deref(), Some("/a/train.py:1"));
        assert_eq!(
            (found.activity, found.layers),
            (Some(Activity::Compilation), vec![])
        );
    }

    #[test]
    fn a_profilers_frame_is_spelt_as_ours() {
        assert_eq!(
            &*Frame::of_span("a (2)/b.py(12): f").text,
            "f (a (2)/b.py:12)"
        );
        assert_eq!(&*Frame::of_span("<built-in a;b>").text, "<built-in a,b>");
    }
}
