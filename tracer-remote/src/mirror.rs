//! A local copy of what lies at a URL, which later commands only bring up to date.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::Write;
use std::path::{Path, PathBuf};
use std::{panic, thread};

use anyhow::{Context, Result, ensure};
use futures::{StreamExt, TryStreamExt, stream};
use object_store::{ObjectMeta, ObjectStoreExt};
use tempfile::NamedTempFile;
use tracer_store::{Manifest, Table, manifest, registry};
use walkdir::WalkDir;

use crate::store::{PARALLEL, Store};
use crate::{cache, settings};

/// What another profiler's file may end in.
const FOREIGN: [&str; 6] = ["json", "gz", "zst", "sqlite", "pb", "nsys-rep"];

type Objects = BTreeMap<PathBuf, ObjectMeta>;
/// Of the files that the copy has.
type Versions = BTreeMap<PathBuf, String>;

/// The copy of a trace, of another profiler's file, or of a folder of those. It has a complete
/// trace's tables only once they have been asked for.
pub struct Mirror {
    store: Store,
    home: PathBuf,
    name: PathBuf,
    objects: Objects,
    /// It is given the bytes that have to be fetched.
    announce: Box<dyn Fn(u64) + Send + Sync>,
}

impl Mirror {
    pub fn open(store: Store, announce: impl Fn(u64) + Send + Sync + 'static) -> Result<Self> {
        let cache = settings::folder("XDG_CACHE_HOME", ".cache", "remote")?;
        let home = cache::claim(&cache, &store.url.to_string());
        let name = PathBuf::from(store.url.key.filename().unwrap_or("trace"));
        // Asked first, so that a trace that ends meanwhile does not pass for whole without its end.
        let was_running = store.writers()?.iter().any(|it| !it.complete);
        let mirror = Self {
            home: home.with_context(|| cannot_keep(&cache))?,
            objects: objects(&store, &name)?,
            announce: Box::new(announce),
            store,
            name,
        };
        let is_in = |path: &Path, tables: &[Table]| tables.iter().any(|&it| mirror.is_in(path, it));
        mirror.with_index(|known| {
            mirror.remove_stale()?;
            if was_running {
                // These say what the trace covers. Fetched last, they claim no part that `--keep`
                // has dropped.
                let claims = [Table::Processes, Table::Sources];
                known.retain(|path, _| !is_in(path, &claims));
                mirror.update(known, &|path| !is_in(path, &claims))?;
            } else {
                mirror.update(known, &|path| !is_in(path, &Table::ALL))?;
            }
            if was_running || !Manifest::read(&mirror.path()).is_ok_and(|it| it.complete) {
                mirror.update(known, &|_| true)?;
            }
            if was_running && known.remove(&mirror.name.join(manifest::FILE)).is_some() {
                Manifest::new(false).write(&mirror.path())?;
            }
            Ok(())
        })?;
        Ok(mirror)
    }

    pub fn path(&self) -> PathBuf {
        self.files().join(&self.name)
    }

    /// It may be called from inside an async runtime.
    pub fn fetch(&self, table: Table) -> Result<()> {
        let fetch = || self.with_index(|known| self.update(known, &|it| self.is_in(it, table)));
        thread::scope(|scope| scope.spawn(fetch).join())
            .unwrap_or_else(|it| panic::resume_unwind(it))
    }

    fn files(&self) -> PathBuf {
        self.home.join("files")
    }

    fn is_in(&self, path: &Path, table: Table) -> bool {
        (path.strip_prefix(&self.name)).is_ok_and(|it| it.starts_with(table.name()))
    }

    /// Other commands may share the copy, and wait meanwhile.
    fn with_index(&self, work: impl FnOnce(&mut Versions) -> Result<()>) -> Result<()> {
        let lock = File::create(self.home.join("lock")).and_then(|it| it.lock().map(|()| it));
        let _lock = lock.with_context(|| cannot_keep(&self.home))?;
        let index = self.home.join("versions.json");
        let known = fs::read(&index).ok();
        let known = known.and_then(|it| serde_json::from_slice(&it).ok());
        let mut known = known.unwrap_or_default();
        work(&mut known)?;
        fs::write(index, serde_json::to_vec(&known)?).with_context(|| cannot_keep(&self.home))
    }

    fn remove_stale(&self) -> Result<()> {
        let files = self.files();
        for file in WalkDir::new(&files).into_iter().flatten() {
            let is_listed = self.objects.contains_key(file.path().strip_prefix(&files)?);
            if file.file_type().is_file() && !is_listed {
                fs::remove_file(file.path()).with_context(|| cannot_keep(&self.home))?;
            }
        }
        Ok(())
    }

    fn update(&self, known: &mut Versions, is_wanted: &dyn Fn(&Path) -> bool) -> Result<()> {
        let files = self.files();
        known.retain(|path, _| self.objects.contains_key(path));
        let wanted = self.objects.iter().filter(|(path, object)| {
            let is_current = || known.get(*path) == Some(&version(object));
            is_wanted(path) && !(is_current() && files.join(path).exists())
        });
        let wanted: Vec<_> = wanted.collect();
        (self.announce)(wanted.iter().map(|it| it.1.size).sum());
        let fetching = stream::iter(wanted).map(async |(path, object)| {
            let fetched = fetch(&self.store, object, &files.join(path)).await;
            fetched.map(|()| (path.clone(), version(object)))
        });
        let fetched: Vec<_> =
            (self.store).run(fetching.buffer_unordered(PARALLEL).try_collect())?;
        known.extend(fetched);
        Ok(())
    }
}

fn cannot_keep(folder: &Path) -> String {
    format!("cannot keep a copy in {folder:?} (set XDG_CACHE_HOME to another place)")
}

/// By their paths in the copy, which is called `name`.
fn objects(store: &Store, name: &Path) -> Result<Objects> {
    let within = |object: ObjectMeta| {
        let parts = object.location.prefix_match(&store.url.key)?;
        let path = parts.fold(name.to_owned(), |path, it| path.join(it.as_ref()));
        // Some stores list a folder as an empty object.
        (object.size > 0).then_some((path, object))
    };
    let mut objects: Objects = store.list("")?.into_iter().filter_map(within).collect();
    let traces = objects.keys().filter(|it| {
        it.ends_with(manifest::FILE) || it.parent().is_some_and(|it| it.ends_with(registry::FOLDER))
    });
    let traces: Vec<_> = traces.cloned().collect();
    if !objects.contains_key(&name.join(manifest::FILE)) {
        let is_foreign = |it: &Path| {
            it.extension()
                .is_some_and(|it| FOREIGN.iter().any(|known| it == *known))
        };
        objects.retain(|path, _| is_foreign(path) && !traces.contains(path));
    }
    if objects.is_empty() {
        objects.extend(store.head()?.map(|it| (name.to_owned(), it)));
    }
    ensure!(
        !objects.is_empty(),
        "there is no trace at {}: give the URL that `-o` was given",
        store.url
    );
    Ok(objects)
}

fn version(object: &ObjectMeta) -> String {
    format!(
        "{:?} {} {}",
        object.e_tag, object.size, object.last_modified
    )
}

/// An object that `--keep` has dropped since it was listed is left out.
async fn fetch(store: &Store, object: &ObjectMeta, path: &Path) -> Result<()> {
    let mut pieces = match store.client.get(&object.location).await {
        Err(object_store::Error::NotFound { .. }) => return Ok(()),
        found => found?.into_stream(),
    };
    let cannot_write = || format!("cannot write {path:?} (set XDG_CACHE_HOME to another place)");
    let folder = path.parent().with_context(cannot_write)?;
    let file = fs::create_dir_all(folder).and_then(|()| NamedTempFile::new_in(folder));
    let mut file = file.with_context(cannot_write)?;
    while let Some(piece) = pieces.try_next().await? {
        file.write_all(&piece).with_context(cannot_write)?;
    }
    file.persist(path).map(drop).with_context(cannot_write)
}
