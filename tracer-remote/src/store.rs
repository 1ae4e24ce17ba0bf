//! The objects under one URL. Calls block.

use std::error::Error;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use futures::{StreamExt, TryStreamExt};
use object_store::aws::AmazonS3;
use object_store::path::Path as Key;
use object_store::{ObjectMeta, ObjectStore, ObjectStoreExt};
use tokio::runtime::{Builder, Runtime};
use tracer_store::registry::{self, Entry};

use crate::location::{Service, Url};
use crate::settings;

/// How many requests are under way at once.
pub(crate) const PARALLEL: usize = 16;

pub struct Store {
    pub url: Url,
    pub(crate) client: AmazonS3,
    runtime: Runtime,
    /// Whether the latest request failed.
    is_down: AtomicBool,
}

impl Store {
    pub fn open(url: Url) -> Result<Self> {
        let client = settings::builder(&url)?.build();
        let runtime = Builder::new_multi_thread()
            .worker_threads(1)
            .enable_all()
            .build();
        Ok(Self {
            client: client.with_context(|| format!("cannot reach {url}: check its settings"))?,
            runtime: runtime.context("cannot start a thread for the object store")?,
            is_down: AtomicBool::new(false),
            url,
        })
    }

    /// Whether there is an object at the URL or under it.
    pub fn is_taken(&self) -> Result<bool> {
        let first =
            self.run(async { Ok(self.client.list(Some(&self.url.key)).try_next().await?) })?;
        Ok(first.is_some() || self.head()?.is_some())
    }

    pub fn writers(&self) -> Result<Vec<Entry>> {
        self.run(self.fetch_writers())
    }

    /// The same, unless the store is down or slow.
    pub fn writers_at_hand(&self) -> Option<Vec<Entry>> {
        self.at_hand(self.fetch_writers())
    }

    async fn fetch_writers(&self) -> Result<Vec<Entry>> {
        let listed = self.client.list(Some(&self.key(registry::FOLDER)?));
        let entries = listed.map(async |it| {
            let json = self.client.get(&it?.location).await?.bytes().await?;
            Ok(Entry::parse(&json))
        });
        entries.buffer_unordered(PARALLEL).try_collect().await
    }

    fn at_hand<T>(&self, work: impl Future<Output = Result<T>>) -> Option<T> {
        const PATIENCE: Duration = Duration::from_secs(2);
        let is_up = !self.is_down.load(Ordering::Relaxed);
        is_up.then(|| {
            self.run(async { tokio::time::timeout(PATIENCE, work).await? })
                .ok()
        })?
    }

    /// The names of the objects in a folder of the trace, unless the store is down or slow.
    pub fn names_in(&self, folder: &str) -> Option<Vec<String>> {
        let listed = self.client.list(Some(&self.key(folder).ok()?));
        let listed: Vec<_> = self.at_hand(async { Ok(listed.try_collect().await?) })?;
        let names = listed.iter().filter_map(|it| it.location.filename());
        Some(names.map(str::to_owned).collect())
    }

    pub(crate) fn list(&self, folder: &str) -> Result<Vec<ObjectMeta>> {
        let prefix = self.key(folder)?;
        self.run(async { Ok(self.client.list(Some(&prefix)).try_collect().await?) })
    }

    /// The object at the URL itself.
    pub(crate) fn head(&self) -> Result<Option<ObjectMeta>> {
        self.run(async {
            match self.client.head(&self.url.key).await {
                Err(object_store::Error::NotFound { .. }) => Ok(None),
                found => Ok(Some(found?)),
            }
        })
    }

    pub(crate) fn key(&self, relative: &str) -> Result<Key> {
        Ok(Key::parse(format!("{}/{relative}", self.url.key))?)
    }

    pub(crate) fn run<T>(&self, work: impl Future<Output = Result<T>>) -> Result<T> {
        let result = self.runtime.block_on(work);
        self.is_down.store(result.is_err(), Ordering::Relaxed);
        result.map_err(|error| match error.downcast_ref::<object_store::Error>() {
            Some(cause) => self.explain(cause),
            None => error,
        })
    }

    /// object_store repeats each cause in the one around it.
    fn explain(&self, error: &(dyn Error + 'static)) -> anyhow::Error {
        let cause = std::iter::successors(Some(error), |&it| it.source()).last();
        let settings = match self.url.service {
            Service::S3 => {
                "AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY, AWS_REGION and AWS_ENDPOINT_URL"
            }
            Service::Cos => "COS_SECRET_ID, COS_SECRET_KEY and COS_REGION",
        };
        let cause = cause.unwrap_or(error).to_string();
        let cause = Vec::from_iter(cause.split_whitespace()).join(" ");
        anyhow!(
            "cannot use {}: {cause}. Check the bucket, the network, and {settings} (sudo passes \
             them on only with -E)",
            self.url
        )
    }
}
