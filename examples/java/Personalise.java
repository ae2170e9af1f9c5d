// Personalises a digit recogniser for a user whose tablet records mirror images. It calls whaam through
// JNA, on a system whose size_t has 64 bits.
//
//     java -cp jna.jar -Djna.library.path=PREFIX/lib Personalise.java SHIPPED.onnx DRAWINGS.csv THEIRS.onnx

import com.sun.jna.Library;
import com.sun.jna.Memory;
import com.sun.jna.Native;
import com.sun.jna.Pointer;
import com.sun.jna.Structure;
import com.sun.jna.ptr.DoubleByReference;
import com.sun.jna.ptr.PointerByReference;
import java.io.IOException;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.List;
import java.util.Map;

public class Personalise {
    /** The part of whaam.h that this program uses. */
    public interface Whaam extends Library {
        String whaam_last_error();
        void whaam_bytes_free(Pointer bytes);
        int whaam_model_load(String path, PointerByReference model);
        void whaam_model_free(Pointer model);
        int whaam_trainer_new(Pointer model, String options, PointerByReference trainer);
        int whaam_trainer_step(Pointer trainer, Tensor[] batch, long count, DoubleByReference loss);
        int whaam_trainer_evaluate(Pointer trainer, Tensor[] batch, long count, PointerByReference json);
        int whaam_trainer_export(Pointer trainer, String path);
        void whaam_trainer_free(Pointer trainer);
    }

    @Structure.FieldOrder({"name", "dtype", "shape", "rank", "data", "byteCount"})
    public static class Tensor extends Structure {
        public String name;
        public String dtype;
        public Pointer shape;
        public long rank;
        public Pointer data;
        public long byteCount;

        /** Gives this tensor memory for its elements. */
        void allocate(String name, String dtype, int elementSize, long... lengths) {
            this.name = name;
            this.dtype = dtype;
            rank = lengths.length;
            shape = new Memory(rank * Long.BYTES);
            shape.write(0, lengths, 0, lengths.length);
            byteCount = elementSize;
            for (long length : lengths) byteCount *= length;
            data = new Memory(byteCount);
        }
    }

    static final int SIDE = 8;
    static final int PIXELS = SIDE * SIDE;
    static final int CORRECTIONS = 200;
    static final String OPTIONS = """
        {"loss": {"type": "CrossEntropy", "output": "logits"}, "optimizer": {"type": "AdamW", "lr": 0.005}}""";
    static final Whaam whaam = Native.load("whaam", Whaam.class, Map.of(Library.OPTION_STRING_ENCODING, "UTF-8"));

    public static void main(String[] args) throws IOException {
        List<String> lines = Files.readAllLines(Path.of(args[1]));
        Tensor[] corrected = mirrored(lines.subList(1, 1 + CORRECTIONS));
        Tensor[] drawnLater = mirrored(lines.subList(1 + CORRECTIONS, lines.size()));

        var model = new PointerByReference();
        var made = new PointerByReference();
        check(whaam.whaam_model_load(args[0], model));
        check(whaam.whaam_trainer_new(model.getValue(), OPTIONS, made));
        whaam.whaam_model_free(model.getValue());
        Pointer trainer = made.getValue();

        showScores("as shipped", trainer, drawnLater);
        for (int step = 0; step < 60; step++) {
            check(whaam.whaam_trainer_step(trainer, corrected, 2, null));
        }
        showScores("personalised", trainer, drawnLater);

        check(whaam.whaam_trainer_export(trainer, args[2]));
        whaam.whaam_trainer_free(trainer);
    }

    static Tensor[] mirrored(List<String> lines) {
        Tensor[] batch = (Tensor[]) new Tensor().toArray(2);
        batch[0].allocate("pixels", "float32", Float.BYTES, lines.size(), PIXELS);
        batch[1].allocate("labels", "int64", Long.BYTES, lines.size());
        for (int row = 0; row < lines.size(); row++) {
            String[] cells = lines.get(row).split(",");
            for (int at = 0; at < PIXELS; at++) {
                float ink = Float.parseFloat(cells[at / SIDE * SIDE + SIDE - 1 - at % SIDE]);
                batch[0].data.setFloat((long) (row * PIXELS + at) * Float.BYTES, ink);
            }
            batch[1].data.setLong((long) row * Long.BYTES, Long.parseLong(cells[PIXELS]));
        }
        return batch;
    }

    static void showScores(String when, Pointer trainer, Tensor[] batch) {
        var json = new PointerByReference();
        check(whaam.whaam_trainer_evaluate(trainer, batch, 2, json));
        System.out.println(when + ": " + json.getValue().getPointer(0).getString(0, "UTF-8"));
        whaam.whaam_bytes_free(json.getValue());
    }

    static void check(int status) {
        if (status != 0) throw new IllegalStateException(whaam.whaam_last_error());
    }
}
