//! What a path on the command line names.

use std::fmt::{self, Display, Formatter};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use object_store::path::Path as Key;

#[derive(Debug, PartialEq, Eq)]
pub enum Location {
    Local(PathBuf),
    Remote(Url),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Service {
    S3,
    Cos,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Url {
    pub(crate) service: Service,
    pub(crate) bucket: String,
    pub(crate) key: Key,
}

impl Location {
    pub fn of(path: &Path) -> Result<Self> {
        let parts = path.to_str().and_then(|it| it.split_once("://"));
        let is_scheme =
            |it: &str| !it.is_empty() && it.chars().all(|it| it.is_ascii_alphanumeric());
        let Some((scheme, rest)) = parts.filter(|it| is_scheme(it.0)) else {
            return Ok(Self::Local(path.to_owned()));
        };
        let service = match scheme {
            "s3" => Service::S3,
            "cos" => Service::Cos,
            "file" => {
                // In a URL these two would end the path.
                let escaped = format!("file://{}", rest.replace('#', "%23").replace('?', "%3F"));
                let local = url::Url::parse(&escaped)
                    .ok()
                    .and_then(|it| it.to_file_path().ok());
                let remedy = || format!("{path:?} names a host: write file:///absolute/path");
                return local.map(Self::Local).with_context(remedy);
            }
            _ => bail!("{path:?} has an unknown scheme: use a path, file://, s3:// or cos://"),
        };
        let (bucket, key) = rest.split_once('/').unwrap_or((rest, ""));
        let is_plain = |it: char| it.is_ascii_alphanumeric() || "-._".contains(it);
        let key = Key::parse(key).ok().filter(|it| !it.as_ref().is_empty());
        let remedy = || format!("{path:?} is no place in a bucket: write {scheme}://BUCKET/PATH");
        ensure!(!bucket.is_empty() && bucket.chars().all(is_plain), remedy());
        Ok(Self::Remote(Url {
            service,
            bucket: bucket.to_owned(),
            key: key.with_context(remedy)?,
        }))
    }
}

impl Display for Url {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let scheme = match self.service {
            Service::S3 => "s3",
            Service::Cos => "cos",
        };
        write!(f, "{scheme}://{}/{}", self.bucket, self.key)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn of(text: &str) -> String {
        match Location::of(Path::new(text)) {
            Ok(Location::Local(path)) => format!("local {}", path.display()),
            Ok(Location::Remote(url)) => url.to_string(),
            Err(error) => error.to_string(),
        }
    }

    #[test]
    fn urls_are_told_from_paths_and_bad_ones_refused() {
        assert_eq!(of("runs/a://b"), "local runs/a://b");
        assert_eq!(of("file:///a%20b/c#1"), "local /a b/c#1");
        assert_eq!(of("cos://runs-125/a b/"), "cos://runs-125/a b");
        assert!(of("gs://runs/a").contains("unknown scheme"));
        assert!(of("file://runs/a").contains("names a host"));
        for bad in ["s3://runs", "s3:///a", "s3://runs/../a", "cos://a@b/c"] {
            assert!(of(bad).contains("BUCKET/PATH"), "{bad}");
        }
    }
}
