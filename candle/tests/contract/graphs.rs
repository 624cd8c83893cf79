//! Captures, and the memory of their graphs.

use std::ffi::c_void;
use std::sync::{Barrier, Mutex, mpsc};
use std::time::Duration;

use crate::*;

const SCRATCH: u64 = 64 * MIB;

/// A graph's executable, for launches on any stream and thread.
#[derive(Clone, Copy)]
struct Executable(usize);

impl Executable {
    fn of(graph: &CudaGraph) -> Self {
        Self(graph.cu_graph_exec() as usize)
    }

    fn launch(self, stream: &Stream) {
        stream.context().bind_to_thread().unwrap();
        // SAFETY: the callers keep the graph alive.
        unsafe { sys::cuGraphLaunch(self.0 as _, stream.cu_stream()) }.result().unwrap();
    }
}

/// Captures a pass that carries `value` through its temporaries, slowly, and into its output. Like a
/// model's logits, the output comes last, and may lie where a temporary was.
fn pass(stream: &Stream, value: u8) -> (CudaGraph, CudaSlice<u8>) {
    capture(stream, || {
        let mut carried = filled(stream, MIB, value);
        for _layer in 0..2 {
            let (mut scratch, mut next) = (filled(stream, SCRATCH, value), filled(stream, MIB, 0));
            let (last, end) = (MIB as usize - 1, SCRATCH as usize - 1);
            stream.memcpy_dtod(&carried.slice(last..), &mut scratch.slice_mut(end..)).unwrap();
            (0..10).for_each(|_| fill(stream, address(&scratch), SCRATCH - 256, 0));
            stream.memcpy_dtod(&scratch.slice(end..), &mut next.slice_mut(last..)).unwrap();
            carried = next;
        }
        carried
    })
}

against_the_driver! { write,
    fn graphs_that_run_in_turn_share_scratch_and_keep_their_outputs(context, install) {
        install(Pool::device(context));
        let (stream, before) = (context.new_stream().unwrap(), free_on_the_card());
        let graphs: Vec<_> = (1..=32).map(|value| (value, pass(&stream, value))).collect();
        for order in [1, 7] {
            (0..32).for_each(|turn| graphs[turn * order % 32].1.0.launch().unwrap());
            // Every other graph has run since the first one wrote its output.
            assert!(graphs.iter().all(|(value, (_, output))| last_byte(&stream, output) == *value));
        }
        let held = before - free_on_the_card();
        println!("32 graphs with outputs of their own hold {} MiB", held / MIB);
        // The driver takes 32 MiB for each graph's outputs.
        assert!(held < 3 * SCRATCH + 32 * 32 * MIB);
    }

    fn graphs_with_no_outputs_of_their_own_hold_one_scratch(context, install) {
        install(Pool::device(context));
        let stream = context.new_stream().unwrap();
        let (mut result, before) = (filled(&stream, 1, 0), free_on_the_card());
        let mut step = |value| stream.memcpy_dtod(&filled(&stream, SCRATCH, value).slice(..1), &mut result);
        let graphs: Vec<_> = (1..=32).map(|value| (value, capture(&stream, || step(value).unwrap()).0)).collect();
        for (value, graph) in &graphs {
            graph.launch().unwrap();
            assert_eq!(last_byte(&stream, &result), *value);
        }
        let held = before - free_on_the_card();
        println!("32 graphs with none hold {} MiB", held / MIB);
        assert!(held < 2 * SCRATCH);
    }
}

against_the_driver! { read,
    fn graphs_that_overlap_on_streams_stay_right(context, install) {
        install(Pool::device(context));
        let streams = [(); 3].map(|()| context.new_stream().unwrap());
        let graphs = [1, 2, 3].map(|value| (value, pass(&streams[0], value)));
        // They run in turn, then at once, at once on other streams, and in turn again.
        for places in [[0, 0, 0], [0, 1, 2], [1, 2, 0], [2, 2, 0], [1, 1, 1]] {
            for ((_, (graph, _)), place) in graphs.iter().zip(places).cycle().take(9) {
                Executable::of(graph).launch(&streams[place]);
            }
            let bystander = filled(&streams[0], SCRATCH, 9);
            context.synchronize().unwrap();
            assert!(graphs.iter().all(|(value, (_, output))| last_byte(&streams[0], output) == *value));
            assert_eq!(last_byte(&streams[0], &bystander), 9);
        }
    }

    fn graphs_that_threads_launch_at_once_stay_right(context, install) {
        install(Pool::device(context));
        let (stream, start) = (&context.per_thread_stream(), &Barrier::new(4));
        let graphs = [1, 2, 3, 4].map(|value| (value, pass(stream, value)));
        std::thread::scope(|scope| {
            for (value, (graph, output)) in &graphs {
                let executable = Executable::of(graph);
                scope.spawn(move || {
                    start.wait();
                    for _ in 0..10 {
                        executable.launch(stream);
                        assert_eq!(last_byte(stream, &filled(stream, MIB, 9)), 9);
                        assert_eq!(last_byte(stream, output), *value);
                    }
                });
            }
        });
    }

    fn a_capture_begins_while_its_stream_is_blocked(context, install) {
        static RELEASE: Mutex<Option<mpsc::Receiver<()>>> = Mutex::new(None);
        unsafe extern "C" fn block(_: *mut c_void) {
            let mut release = RELEASE.lock().unwrap();
            // A capture that waits for the stream ends this way, and then cannot send.
            _ = release.take().unwrap().recv_timeout(Duration::from_secs(20));
        }
        install(Pool::device(context));
        let (stream, (sender, receiver)) = (context.new_stream().unwrap(), mpsc::channel());
        *RELEASE.lock().unwrap() = Some(receiver);
        // SAFETY: the function does not call CUDA.
        unsafe { sys::cuLaunchHostFunc(stream.cu_stream(), Some(block), null_mut()) }.result().unwrap();
        stream.begin_capture(GLOBAL).unwrap();
        sender.send(()).expect("the capture waited for its stream");
        stream.end_capture(AUTO_FREE).unwrap();
    }
}

alone! {
    fn a_graph_with_a_live_output_may_be_launched_again_whatever_its_flags(context) {
        install(tight(context)).unwrap();
        let stream = context.new_stream().unwrap();
        stream.begin_capture(GLOBAL).unwrap();
        let output = filled(&stream, 1, 7);
        let graph = stream.end_capture(CUgraphInstantiate_flags(0)).unwrap().unwrap();
        (0..3).for_each(|_| graph.launch().unwrap());
        assert_eq!(last_byte(&stream, &output), 7);
    }

    fn only_the_streams_of_a_capture_leave_the_pool(context) {
        let pool = install(tight(context)).unwrap();
        let [main, branch, other] = [(); 3].map(|()| context.new_stream().unwrap());
        let (graph, (output, eager)) = capture(&main, || {
            branch.join(&main).unwrap();
            let output = filled(&branch, 100, 1);
            main.join(&branch).unwrap();
            (output, filled(&other, 1000, 2))
        });
        graph.launch().unwrap();
        let later = filled(&main, 10_000, 3);
        assert_eq!(pool.stats().requested_bytes, 11_000);
        assert_eq!([last_byte(&main, &output), last_byte(&other, &eager), last_byte(&main, &later)], [1, 2, 3]);
    }

    fn a_graph_holds_an_earlier_slice_that_its_capture_drops(context) {
        install(tight(context)).unwrap();
        let stream = context.new_stream().unwrap();
        let (input, mut output) = (filled(&stream, LARGE, 4), filled(&stream, 1, 0));
        let (graph, ()) = capture(&stream, || {
            stream.memcpy_dtod(&input.slice(..1), &mut output).unwrap();
            drop(input);
        });
        assert!(is_full(&stream));
        graph.launch().unwrap();
        assert_eq!(last_byte(&stream, &output), 4);
    }

    fn graph_memory_comes_out_of_the_budget(context) {
        let pool = install(Pool::device(context).budget(4 * SCRATCH)).unwrap();
        let stream = context.new_stream().unwrap();
        filled(&stream, 4 * SCRATCH, 0);
        stream.synchronize().unwrap();
        let (graph, output) = capture(&stream, || filled(&stream, 2 * SCRATCH, 1));
        graph.launch().unwrap();
        // The pool can give pages up only once it has seen their stream idle.
        stream.synchronize().unwrap();
        graph.launch().unwrap();
        assert!(pool.stats().reserved_bytes <= 2 * SCRATCH);
        assert!(context.mem_get_info().unwrap().0 as u64 <= 2 * SCRATCH);
        assert!(uninitialised(&stream, 3 * SCRATCH).is_err());
        assert_eq!(last_byte(&stream, &output), 1);
        drop((output, graph));
        stream.synchronize().unwrap();
        uninitialised(&stream, 4 * SCRATCH).unwrap();
    }

    fn a_graph_in_a_scope_holds_its_slices_until_it_is_gone(context) {
        let pool = install(tight(context)).unwrap();
        let scope = Scope::pool(&pool).unwrap();
        for stream in [context.new_stream().unwrap(), context.per_thread_stream()] {
            let input = filled(&stream, 1, 0);
            let (graph, output) = scope.run(|| capture(&stream, || {
                filled(&stream, LARGE, 9);
                let (mut scratch, mut output) = (filled(&stream, LARGE, 8), filled(&stream, 1, 7));
                stream.memcpy_dtod(&input, &mut scratch).unwrap();
                stream.memcpy_dtod(&scratch.slice(..1), &mut output).map(|()| output).unwrap()
            }));
            let bystander = filled(&stream, 16 * MIB, 5);
            for value in 1..4 {
                fill(&stream, address(&input), 1, value);
                graph.launch().unwrap();
                assert_eq!((last_byte(&stream, &output), last_byte(&stream, &bystander)), (value, 5));
            }
            drop(output);
            assert!(is_full(&stream));
            drop(graph);
            context.synchronize().unwrap();
            while pool.live_graphs().unwrap() > 0 {
                std::thread::yield_now();
            }
            assert!(!is_full(&stream));
        }
    }

    fn a_graph_in_a_scope_may_be_launched_on_another_stream(context) {
        let scope = Scope::pool(&install(tight(context)).unwrap()).unwrap();
        let side = context.new_stream().unwrap();
        for main in [context.new_stream().unwrap(), context.per_thread_stream()] {
            let (block, mut seen) = (filled(&main, 20 * MIB, 1), filled(&main, 1, 0));
            read_late(&main, &block, &mut seen);
            drop(block);
            let (graph, ()) = scope.run(|| capture(&main, || drop(filled(&main, 20 * MIB, 9))));
            Executable::of(&graph).launch(&side);
            context.synchronize().unwrap();
            assert_eq!(last_byte(&main, &seen), 1);
        }
    }

    fn a_failed_capture_in_a_scope_gives_its_slices_back(context) {
        let (pool, stream) = (install(tight(context)).unwrap(), context.new_stream().unwrap());
        Scope::pool(&pool).unwrap().run(|| stream.begin_capture(GLOBAL)).unwrap();
        let slice = filled(&stream, LARGE, 1);
        stream.synchronize().unwrap_err();
        drop(slice);
        stream.end_capture(CUgraphInstantiate_flags(0)).map(drop).unwrap_err();
        while pool.live_graphs().unwrap() > 0 {
            std::thread::yield_now();
        }
        assert!(pool.stats().live_buffers() == 0 && !is_full(&stream));
        // The judge's verdict would be against the call that spoiled the capture.
        return stream.synchronize().unwrap();
    }

    fn a_handler_may_wait_for_a_thread_that_captures(context) {
        let turns = Arc::new(Barrier::new(2));
        let waiting = turns.clone();
        let handler = move |_: &_| {
            waiting.wait();
            waiting.wait();
            false
        };
        install(tight(context).on_out_of_memory(handler)).unwrap();
        let (main, side) = (context.new_stream().unwrap(), context.new_stream().unwrap());
        let slice = filled(&main, LARGE, 1);
        let failing = std::thread::spawn(move || is_full(&side));
        turns.wait();
        capture(&main, || fill(&main, address(&slice), 1, 2));
        turns.wait();
        assert!(failing.join().unwrap());
    }

    fn captures_on_default_streams_survive_the_ends_of_other_threads(context) {
        install(tight(context)).unwrap();
        let stream = context.per_thread_stream();
        // SAFETY: the slices are never read.
        let allocate = || unsafe { stream.alloc::<u8>(100) }.unwrap();
        std::thread::scope(|scope| {
            // Each thread's end retires the stream of the one before it, through the legacy stream.
            let others = scope.spawn(|| {
                (0..2000).fold(None, |last, _| {
                    Some(scope.spawn(|| (allocate(), last).0).join().unwrap())
                })
            });
            while !others.is_finished() {
                capture(&stream, || ());
            }
        });
    }

    fn captures_on_default_streams_survive_another_threads_misses(context) {
        install(tight(context)).unwrap();
        let (stream, start) = (context.per_thread_stream(), Barrier::new(2));
        std::thread::scope(|scope| {
            let capturer = scope.spawn(|| {
                let slice = filled(&stream, 4 * MIB, 0);
                start.wait();
                for value in 0..200 {
                    filled(&stream, 20 * MIB, 0);
                    let (graph, ()) = capture(&stream, || fill(&stream, address(&slice), 4 * MIB, value));
                    graph.launch().unwrap();
                    assert_eq!(last_byte(&stream, &slice), value);
                }
            });
            start.wait();
            while !capturer.is_finished() {
                filled(&stream, 30 * MIB, 1);
            }
        });
    }
}
