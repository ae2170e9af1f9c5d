//! MPI's binary interface: the functions that whaam calls, and the constants of `mpi.h`.
//!
//! The standard fixes only the source interface. A handle, such as a communicator or a data type, is
//! an `int` with a fixed value in MPICH's family, and the address of a global in Open MPI. So all
//! here is generic over the handle type `H`, and [`Family`] finds out which one a library has.

use std::ffi::{c_char, c_int, c_void};

use libloading::os::unix::Library;
use whaam_ir::{Error, Result, ensure, error};

/// `MPI_THREAD_SERIALIZED`: any thread may call MPI, but only one at a time. Both families agree on it.
pub(super) const THREAD_SERIALIZED: c_int = 2;

/// The values of `mpi.h` that differ between the families.
pub(super) struct Constants<H> {
    /// `MPI_COMM_WORLD`
    pub world: H,
    /// `MPI_BYTE`
    pub byte: H,
    /// `MPI_FLOAT`
    pub float: H,
    /// `MPI_DOUBLE`
    pub double: H,
    /// `MPI_SUM`
    pub sum: H,
    /// The pointer `MPI_IN_PLACE`
    pub in_place: usize,
    /// The pointer `MPI_STATUS_IGNORE`
    pub ignore_status: usize,
}

/// A family of MPI libraries that share a binary interface.
pub(super) enum Family {
    Mpich(Constants<c_int>),
    OpenMpi(Constants<usize>),
}

/// MPICH's ABI initiative keeps these values the same across its family.
const MPICH_CONSTANTS: Constants<c_int> = Constants {
    world: 0x4400_0000,
    byte: 0x4c00_010d,
    float: 0x4c00_040a,
    double: 0x4c00_080b,
    sum: 0x5800_0003,
    in_place: usize::MAX,
    ignore_status: 1,
};

/// What the members of MPICH's family call themselves.
const MPICH_FAMILY: [&str; 3] = ["MPICH", "Intel(R) MPI", "MVAPICH"];

impl Family {
    /// Fails for a library of neither family, which would crash on the wrong constants.
    pub fn of(library: &Library) -> Result<Self> {
        if let Ok(world) = address_of(library, "ompi_mpi_comm_world") {
            return Ok(Self::OpenMpi(Constants {
                world,
                byte: address_of(library, "ompi_mpi_byte")?,
                float: address_of(library, "ompi_mpi_float")?,
                double: address_of(library, "ompi_mpi_double")?,
                sum: address_of(library, "ompi_mpi_op_sum")?,
                in_place: 1,
                ignore_status: 0,
            }));
        }

        let version = version_of(library)?;
        ensure!(
            MPICH_FAMILY.iter().any(|name| version.contains(name)),
            Unsupported,
            "the MPI library is neither Open MPI nor of MPICH's family: {}",
            version.lines().next().unwrap_or_default()
        );
        Ok(Self::Mpich(MPICH_CONSTANTS))
    }
}

fn missing_symbol(why: libloading::Error) -> Error {
    error!(Unsupported, "the MPI library lacks a part of MPI 3: {why}")
}

fn address_of(library: &Library, name: &str) -> Result<usize> {
    // SAFETY: only the symbol's address is used, so its type does not matter.
    let symbol = unsafe { library.get::<*mut c_void>(name.as_bytes()) }.map_err(missing_symbol)?;
    Ok(symbol.into_raw().expose_provenance())
}

/// How the library describes itself.
fn version_of(library: &Library) -> Result<String> {
    let functions = Functions::<c_int>::load(library)?;
    let mut text = vec![0_u8; 1 << 14];
    let mut len = 0;
    // SAFETY: this function takes no handle, may be called before MPI starts, and writes at most
    // MPI_MAX_LIBRARY_VERSION_STRING bytes, which is 8192 or less.
    unsafe { (functions.library_version)(text.as_mut_ptr(), &raw mut len) };
    Ok(String::from_utf8_lossy(&text[..len as usize]).into())
}

/// Declares [`Functions`], with a field for each row `field = "C name"(argument types);`.
macro_rules! functions {
    ($($field:ident = $name:literal ($($argument:ty),*);)*) => {
        /// Pointers to MPI's functions. Each returns 0 on success.
        pub(super) struct Functions<H> {
            $(pub $field: unsafe extern "C" fn($($argument),*) -> c_int,)*
        }

        impl<H> Functions<H> {
            /// The pointers stay valid only as long as `library` stays loaded.
            pub fn load(library: &Library) -> Result<Self> {
                // SAFETY: each signature is the standard's, with `H` for every handle.
                unsafe {
                    Ok(Self { $($field: *library.get($name.as_bytes()).map_err(missing_symbol)?,)* })
                }
            }
        }
    };
}

// Arguments of `usize` are the pointers that stand for MPI_IN_PLACE and MPI_STATUS_IGNORE.
functions! {
    library_version = "MPI_Get_library_version"(*mut u8, *mut c_int);
    processor_name = "MPI_Get_processor_name"(*mut u8, *mut c_int);
    initialized = "MPI_Initialized"(*mut c_int);
    finalized = "MPI_Finalized"(*mut c_int);
    init_thread = "MPI_Init_thread"(*mut c_int, *mut *mut *mut c_char, c_int, *mut c_int);
    query_thread = "MPI_Query_thread"(*mut c_int);
    finalize = "MPI_Finalize"();
    abort = "MPI_Abort"(H, c_int);
    duplicate = "MPI_Comm_dup"(H, *mut H);
    rank = "MPI_Comm_rank"(H, *mut c_int);
    size = "MPI_Comm_size"(H, *mut c_int);
    test = "MPI_Test"(*mut H, *mut c_int, usize);
    probe = "MPI_Iprobe"(c_int, c_int, H, *mut c_int, usize);
    all_reduce = "MPI_Iallreduce"(usize, *mut u8, c_int, H, H, H, *mut H);
    reduce_scatter = "MPI_Ireduce_scatter_block"(usize, *mut u8, c_int, H, H, H, *mut H);
    all_gather = "MPI_Iallgather"(usize, c_int, H, *mut u8, c_int, H, H, *mut H);
    broadcast = "MPI_Ibcast"(*mut u8, c_int, H, c_int, H, *mut H);
    send = "MPI_Isend"(*mut u8, c_int, H, c_int, c_int, H, *mut H);
    receive = "MPI_Irecv"(*mut u8, c_int, H, c_int, c_int, H, *mut H);
}
