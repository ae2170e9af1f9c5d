//! MPI's functions and constants. Handles are integers in MPICH, and addresses in Open MPI.

use std::ffi::{c_char, c_int, c_void};

use libloading::os::unix::Library;
use whaam_ir::{Result, ensure, error};

pub(crate) const THREAD_SERIALIZED: c_int = 2;

/// The values of `mpi.h` that differ between the two.
pub(crate) struct Constants<H> {
    pub world: H,
    pub byte: H,
    pub float: H,
    pub double: H,
    pub sum: H,
    pub in_place: usize,
    pub ignore_status: usize,
}

pub(crate) enum Flavour {
    Mpich(Constants<c_int>),
    OpenMpi(Constants<usize>),
}

fn missing(why: libloading::Error) -> whaam_ir::Error {
    error!(Unsupported, "the MPI library lacks a part of MPI 3: {why}")
}

impl Flavour {
    pub fn of(library: &Library) -> Result<Self> {
        let address = |name: &str| {
            // SAFETY: the symbol's address is all that is used.
            let symbol = unsafe { library.get::<*mut c_void>(name.as_bytes()) };
            symbol.map(|symbol| symbol.into_raw().expose_provenance()).map_err(missing)
        };
        if let Ok(world) = address("ompi_mpi_comm_world") {
            return Ok(Self::OpenMpi(Constants {
                world,
                byte: address("ompi_mpi_byte")?,
                float: address("ompi_mpi_float")?,
                double: address("ompi_mpi_double")?,
                sum: address("ompi_mpi_op_sum")?,
                in_place: 1,
                ignore_status: 0,
            }));
        }
        let (mut version, mut len) = (vec![0_u8; 1 << 14], 0);
        // SAFETY: this function takes no handle, may be called at any time, and writes at most
        // MPI_MAX_LIBRARY_VERSION_STRING bytes, which is 8192 or less.
        unsafe {
            (Functions::<c_int>::load(library)?.library_version)(version.as_mut_ptr(), &raw mut len)
        };
        let version = String::from_utf8_lossy(&version[..len as usize]);
        ensure!(
            ["MPICH", "Intel(R) MPI", "MVAPICH"].iter().any(|name| version.contains(name)),
            Unsupported,
            "the MPI library is neither Open MPI nor of MPICH's family: {}",
            version.lines().next().unwrap_or_default()
        );
        Ok(Self::Mpich(Constants {
            world: 0x4400_0000,
            byte: 0x4c00_010d,
            float: 0x4c00_040a,
            double: 0x4c00_080b,
            sum: 0x5800_0003,
            in_place: usize::MAX,
            ignore_status: 1,
        }))
    }
}

macro_rules! functions {
    ($($field:ident = $name:literal ($($argument:ty),*);)*) => {
        pub(crate) struct Functions<H> {
            $(pub $field: unsafe extern "C" fn($($argument),*) -> c_int,)*
        }

        impl<H> Functions<H> {
            /// The library must never be unloaded.
            pub fn load(library: &Library) -> Result<Self> {
                // SAFETY: each signature is the standard's, with `H` for every handle.
                unsafe { Ok(Self { $($field: *library.get($name.as_bytes()).map_err(missing)?,)* }) }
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
