//! Finds the CUPTI that belongs to the job.

use std::ffi::{CStr, CString, OsStr, c_int, c_void};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::ptr::NonNull;

use super::driver;

/// The toolkit's libraries whose major version is CUDA's. A job with a static libcudart may have
/// the others.
const TOOLKIT: [&str; 5] = [
    "libcudart",
    "libcublas",
    "libcublasLt",
    "libnvrtc",
    "libnvJitLink",
];
const OLDEST_MAJOR: u32 = 11;

/// A shared library that stays loaded for good.
pub struct Library {
    handle: NonNull<c_void>,
    pub path: PathBuf,
}

// SAFETY: the loader's handles may be used from any thread.
unsafe impl Send for Library {}
// SAFETY: as above.
unsafe impl Sync for Library {}

impl Library {
    pub fn open(path: &Path, flags: c_int) -> Option<Self> {
        let name = CString::new(path.as_os_str().as_bytes()).ok()?;
        // SAFETY: the name is a C string, and the library is NVIDIA's or already loaded.
        let handle = unsafe { libc::dlopen(name.as_ptr(), libc::RTLD_LAZY | flags) };
        if handle.is_null() {
            // SAFETY: only clears this thread's message, which the job might take for its own.
            unsafe { libc::dlerror() };
        }
        Some(Self {
            handle: NonNull::new(handle)?,
            path: path.into(),
        })
    }

    /// # Safety
    /// `F` must be a function pointer with the symbol's signature.
    pub unsafe fn function<F: Copy>(&self, name: &CStr) -> Option<F> {
        // SAFETY: the handle is never closed, and the caller vouches for `F`.
        unsafe {
            let address = libc::dlsym(self.handle.as_ptr(), name.as_ptr());
            if address.is_null() {
                libc::dlerror();
                return None;
            }
            Some(std::mem::transmute_copy(&address))
        }
    }

    /// The function that the loader would bind one of its names to, or zero.
    pub fn binding(&self, name: &CStr) -> usize {
        // SAFETY: only an address is taken.
        let own = || unsafe { self.function(name) };
        crate::image::global(name).or_else(own).unwrap_or(0)
    }
}

pub fn loaded_cupti() -> Option<Result<Library, String>> {
    let loaded = loaded_libraries();
    let path = preferred_cupti(&loaded)?;
    let refusal = || format!("the job's {} cannot be opened", path.display());
    Some(Library::open(path, libc::RTLD_NOLOAD).ok_or_else(refusal))
}

/// The CUPTI that the job has loaded or, failing that, the one of its toolkit.
pub fn find_cupti() -> Result<Library, String> {
    // A second copy would fight with the first, so none is loaded beside a mapped one.
    if let Some(cupti) = loaded_cupti() {
        return cupti;
    }
    let newest = driver::major_version().ok_or("the job has not loaded the CUDA driver")?;
    let loaded = loaded_libraries();
    let toolkit = Toolkit::of(&loaded, newest);
    (toolkit.cupti_paths(&toolkit_roots()).iter())
        .find_map(|path| Library::open(path, libc::RTLD_LOCAL))
        .ok_or_else(|| {
            let majors: Vec<_> = toolkit.majors.iter().map(u32::to_string).collect();
            format!(
                "the job has not loaded libcupti, and none for CUDA {} was found; install the \
                 CUDA toolkit's CUPTI, and start the job with its folder in LD_LIBRARY_PATH",
                majors.join(" or ")
            )
        })
}

/// Triton bundles copies of its own, which need not match the job's runtime.
fn preferred_cupti(loaded: &[PathBuf]) -> Option<&PathBuf> {
    let copies = loaded.iter().filter(|path| is_named(path, "libcupti"));
    copies.min_by_key(|path| path.iter().any(|part| part == "triton"))
}

/// Matches `libx.so.12`, and `libx-1a2b.so.12` as wheels rename it.
pub fn is_named(path: &Path, stem: &str) -> bool {
    let name = path.file_name().and_then(OsStr::to_str);
    let rest = name.and_then(|name| name.strip_prefix(stem));
    rest.is_some_and(|rest| rest.starts_with(['.', '-']) && rest.contains(".so"))
}

pub fn major_version(path: &Path) -> Option<u32> {
    let (_, version) = path.file_name()?.to_str()?.split_once(".so.")?;
    version.split('.').next()?.parse().ok()
}

fn toolkit_roots() -> Vec<PathBuf> {
    // `getenv` on our thread would race with the job's `setenv`.
    let environment = std::fs::read("/proc/self/environ").unwrap_or_default();
    let entries = environment.split(|&byte| byte == 0);
    let named = entries.filter_map(|entry| {
        entry
            .strip_prefix(b"CUDA_HOME=")
            .or_else(|| entry.strip_prefix(b"CUDA_PATH="))
    });
    let absolute = named.filter(|root| root.starts_with(b"/"));
    absolute
        .map(|root| OsStr::from_bytes(root).into())
        .collect()
}

/// What a job shows of the CUDA that it was built with.
struct Toolkit<'a> {
    folder: Option<&'a Path>,
    /// Those that it may have, newest first.
    majors: Vec<u32>,
}

impl<'a> Toolkit<'a> {
    /// The driver's version is only an upper bound, since it runs older programs too.
    fn of(loaded: &'a [PathBuf], driver_major: u32) -> Self {
        let known = TOOLKIT.iter().find_map(|stem| {
            let path = loaded.iter().find(|path| is_named(path, stem))?;
            Some((path.parent(), vec![major_version(path)?]))
        });
        let any = || (None, (OLDEST_MAJOR..=driver_major).rev().collect());
        let (folder, majors) = known.unwrap_or_else(any);
        Self { folder, majors }
    }

    /// Best first: beside its libraries, in the job's search path, in the toolkits that the job and
    /// the system name, and in any other.
    fn cupti_paths(&self, roots: &[PathBuf]) -> Vec<PathBuf> {
        let inside = |root: &Path| ["lib64", "extras/CUPTI/lib64"].map(|it| root.join(it));
        let mut folders = Vec::new();
        if let Some(folder) = self.folder {
            let near = ["", "../../cuda_cupti/lib", "../extras/CUPTI/lib64"];
            folders.extend(near.map(|relative| folder.join(relative)));
        }
        folders.push(PathBuf::new());
        folders.extend(roots.iter().flat_map(|root| inside(root)));
        folders.extend(inside(Path::new("/usr/local/cuda")));
        for major in &self.majors {
            folders.extend(inside(Path::new(&format!("/usr/local/cuda-{major}"))));
        }
        let name = |major: &u32| match major {
            11 => "libcupti.so.11.8".into(),
            _ => format!("libcupti.so.{major}"),
        };
        let paths = folders.iter().flat_map(|folder| {
            let names = self.majors.iter().map(name);
            names.map(|name| folder.join(name))
        });
        paths.collect()
    }
}

/// In the order of loading.
fn loaded_libraries() -> Vec<PathBuf> {
    unsafe extern "C" fn add(info: *mut libc::dl_phdr_info, _: usize, paths: *mut c_void) -> c_int {
        // SAFETY: the loader passes a valid entry, and the vector given below.
        unsafe {
            if !(*info).dlpi_name.is_null() {
                let name = CStr::from_ptr((*info).dlpi_name).to_bytes();
                (*paths.cast::<Vec<PathBuf>>()).push(OsStr::from_bytes(name).into());
            }
        }
        0
    }
    let mut paths = Vec::new();
    // SAFETY: `paths` outlives the call.
    unsafe { libc::dl_iterate_phdr(Some(add), (&raw mut paths).cast()) };
    paths
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn prefers_the_jobs_cupti_to_tritons() {
        let loaded = [
            "/env/libcupti_wrapper.so",
            "/env/triton/lib/libcupti.so.12",
            "/env/torch/lib/libcupti-ab12.so.13",
        ]
        .map(PathBuf::from);
        assert_eq!(preferred_cupti(&loaded), Some(&loaded[2]));
        assert_eq!(preferred_cupti(&loaded[..2]), Some(&loaded[1]));
        assert_eq!(preferred_cupti(&loaded[..1]), None);
    }

    fn paths(loaded: &[&str], roots: &[&str]) -> Vec<PathBuf> {
        let owned = |paths: &[&str]| paths.iter().map(PathBuf::from).collect::<Vec<_>>();
        Toolkit::of(&owned(loaded), 13).cupti_paths(&owned(roots))
    }

    #[test]
    fn looks_beside_the_jobs_toolkit_first_and_only_for_its_version() {
        for library in ["libcudart.so.12.4.127", "libcublas.so.12"] {
            let paths = paths(&["/lib/libcufft.so.11", &format!("/env/{library}")], &[]);
            assert_eq!(paths[0], Path::new("/env/libcupti.so.12"));
            assert!(paths.contains(&"libcupti.so.12".into()));
            assert!(paths.iter().all(|it| major_version(it) == Some(12)));
        }
    }

    #[test]
    fn a_static_job_gets_the_toolkit_that_it_names_under_a_newer_driver() {
        let installed = [
            "/usr/local/cuda/lib64/libcupti.so.13",
            "/opt/cuda/extras/CUPTI/lib64/libcupti.so.12",
        ]
        .map(PathBuf::from);
        let found = |roots| (paths(&[], roots).into_iter()).find(|it| installed.contains(it));
        assert_eq!(found(&["/opt/cuda"]).as_ref(), Some(&installed[1]));
        assert_eq!(found(&[]).as_ref(), Some(&installed[0]));
    }
}
