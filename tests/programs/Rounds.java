// Three methods that take 60, 30 and 10% of the time, for ever. Prints a line when it starts.
//
// usage: java Rounds [quick | virtual | upheaval]
//   quick     Prints the line at once, and not once it is compiled.
//   virtual   Works in a virtual thread.
//   upheaval  Keeps throwing its compiled code away, and collecting garbage.
import java.lang.invoke.MethodHandle;
import java.lang.invoke.MethodHandles;
import java.lang.invoke.MutableCallSite;

class Rounds {
    // Compiled code relies on this site's target, and so is deoptimised when that changes.
    static final MutableCallSite SITE = new MutableCallSite(MethodHandles.constant(long.class, 1L));
    static final MethodHandle STEP = SITE.dynamicInvoker();
    static long sink, unit, warmUp = 2000;

    static void burn(long units) throws Throwable {
        for (long turn = 0; turn < unit * units; turn++) sink = 31 * sink + (long) STEP.invokeExact(); // the work
    }

    static void sixty() throws Throwable {
        burn(6);
    }

    static void thirty() throws Throwable {
        burn(3);
    }

    static void ten() throws Throwable {
        burn(1);
    }

    static void serve() {
        try {
            for (long round = 0; ; round++) {
                // Rounds of a fixed length could run in lockstep with the sampling timer.
                unit = 10000 + Math.floorMod(System.nanoTime(), 20011);
                sixty();
                thirty();
                ten();
                if (round == warmUp) System.out.println();
            }
        } catch (Throwable error) {
            throw new Error(error);
        }
    }

    public static void main(String[] arguments) throws Exception {
        String scene = String.join("", arguments);
        if (scene.equals("quick")) warmUp = 0;
        if (scene.equals("virtual")) {
            Runnable work = Rounds::serve;
            ((Thread) Thread.class.getMethod("startVirtualThread", Runnable.class).invoke(null, work)).join();
        } else if (scene.equals("upheaval")) {
            new Thread(Rounds::serve).start();
            for (long step = 2; ; step++) {
                Thread.sleep(300);
                SITE.setTarget(MethodHandles.constant(long.class, step));
                System.gc();
            }
        }
        serve();
    }
}
