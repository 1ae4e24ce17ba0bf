//! Names the job's `nn.Module`s as `named_modules()` would, by reading their `_modules`.

use std::time::{Duration, Instant};

use rustc_hash::{FxHashMap, FxHashSet};
use tracer_common::stacks::PythonFrame;
use tracer_process::python::Objects;
use tracer_store::sites::Layer;

const MAX_MODULES: usize = 1 << 17;
const MAX_DEPTH: usize = 64;
/// Beyond this many, models of one class share a name, as the job may make one in every step.
const MAX_NAMESAKES: u32 = 8;
/// A model is read again at most this often, for the layers that it has gained.
const REREAD: Duration = Duration::from_secs(2);
const RECHECK: Duration = Duration::from_millis(500);

struct Known {
    /// The address of its type, which tells it from a later object in its place.
    class: u64,
    layer: Layer,
    root: u64,
    /// The module that holds it, unless it is the root.
    holder: Option<u64>,
    checked_at: Instant,
}

#[derive(Default)]
pub struct Layers {
    /// By address.
    known: FxHashMap<u64, Known>,
    /// How many models with layers each class has had.
    models: FxHashMap<String, u32>,
    /// The latest outermost module.
    root: u64,
    reread_at: Option<Instant>,
    pub has_renamed: bool,
    pub has_new_model: bool,
}

impl Layers {
    /// That of a frame which calls a module. `None` for a module that its caller's model does not
    /// hold, such as one that is made on the spot.
    pub fn find(
        &mut self,
        objects: &Objects,
        frame: &PythonFrame,
        is_outermost: bool,
    ) -> Option<Layer> {
        let module = Some(frame.first).filter(|&it| it != 0)?;
        let class = Some(frame.first_type)
            .filter(|&it| it != 0)
            .or_else(|| objects.type_of(module))?;
        self.check(objects, module);
        if self.get(module, class).is_none() {
            if self.known.len() >= MAX_MODULES {
                self.known.clear();
            }
            if is_outermost {
                self.add_model(objects, module, class);
            } else if self.reread_at.is_none_or(|it| it.elapsed() >= REREAD) {
                self.reread_at = Some(Instant::now());
                let model = self.known.get(&self.root)?.layer.model.clone();
                self.add_children(objects, self.root, &model);
            }
        }
        let (layer, root) = self
            .get(module, class)
            .map(|it| (it.layer.clone(), it.root))?;
        if is_outermost {
            self.root = root;
        }
        Some(layer)
    }

    /// Forgets a model's layers if this one has left its holder. Another has then taken its address,
    /// as when a search builds one model after another.
    fn check(&mut self, objects: &Objects, module: u64) {
        let due = self
            .known
            .get_mut(&module)
            .filter(|it| it.checked_at.elapsed() >= RECHECK);
        let Some(Known {
            holder: Some(holder),
            root,
            layer,
            checked_at,
            ..
        }) = due
        else {
            return;
        };
        let key = layer.name.rsplit('.').next();
        let is_it = |it: &(String, u64)| Some(&*it.0) == key && it.1 == module;
        *checked_at = Instant::now();
        if !objects.is_alive(*holder) || !children(objects, *holder).iter().any(is_it) {
            let root = *root;
            self.known
                .retain(|_, it| it.root != root || it.holder.is_none());
            (self.reread_at, self.has_renamed) = (None, true);
        }
    }

    fn get(&self, module: u64, class: u64) -> Option<&Known> {
        self.known.get(&module).filter(|it| it.class == class)
    }

    fn add_model(&mut self, objects: &Objects, root: u64, class: u64) -> Option<()> {
        let name = objects.type_name(class)?;
        let is_there = objects.type_of(root) == Some(class);
        let has_layers = is_there && !children(objects, root).is_empty();
        let count = self.models.entry(name.clone()).or_default();
        *count = MAX_NAMESAKES.min(*count + u32::from(has_layers));
        let model = match *count {
            2.. if has_layers => format!("{name}#{count}"),
            _ => name.clone(),
        };
        let layer = Layer {
            model: model.clone(),
            name: "".into(),
            class: name,
        };
        self.known.insert(
            root,
            Known {
                class,
                layer,
                root,
                holder: None,
                checked_at: Instant::now(),
            },
        );
        self.has_new_model |= has_layers;
        has_layers.then(|| self.add_children(objects, root, &model))
    }

    /// Depth first, so that a shared module has the first of its names.
    fn add_children(&mut self, objects: &Objects, root: u64, model: &str) {
        let (mut seen, mut absorbed) = (FxHashSet::default(), FxHashSet::from_iter([root]));
        let mut waiting = vec![(String::new(), root, None, 0)];
        while let Some((name, module, holder, depth)) = waiting.pop() {
            if !seen.insert(module) || depth > MAX_DEPTH || seen.len() + waiting.len() > MAX_MODULES
            {
                continue;
            }
            let Some(class) = objects.type_of(module) else {
                continue;
            };
            self.check(objects, module);
            // A model that was called by itself turns out to be a part. One that only borrows the
            // layers of another, as a slice of a `Sequential` does, leaves them their names.
            match self.get(module, class).map(|it| it.root) {
                Some(_) if module == root => {}
                Some(owner) if owner != module && !absorbed.contains(&owner) => continue,
                owner => {
                    self.has_renamed |= owner.is_some_and(|it| absorbed.insert(it));
                    let layer = Layer {
                        model: model.to_owned(),
                        name: name.clone(),
                        class: objects.type_name(class).unwrap_or_default(),
                    };
                    self.known.insert(
                        module,
                        Known {
                            class,
                            layer,
                            root,
                            holder,
                            checked_at: Instant::now(),
                        },
                    );
                }
            }
            let dot = if name.is_empty() { "" } else { "." };
            let inner = children(objects, module).into_iter().rev();
            waiting.extend(
                inner.map(|(own, child)| {
                    (format!("{name}{dot}{own}"), child, Some(module), depth + 1)
                }),
            );
        }
    }
}

fn children(objects: &Objects, module: u64) -> Vec<(String, u64)> {
    let modules = objects.attribute(module, "_modules");
    modules.map_or(Vec::new(), |it| objects.items(it))
}
