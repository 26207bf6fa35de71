description: >
  Speech to text with Whisper-tiny (OpenAI, Apache 2.0), from the samples on. For a recording of your own, add
  --input audio=FILE.mp3. A long one is cut into pieces, and each gives a line. It needs the hub and text extras.
params:
  language: 50259  # The token <|en|>; 50261 is German, 50262 Spanish and 50265 French.
  new_tokens: 445  # As many as the decoder has room for.
  model: hf://openai/whisper-tiny
  layers: 4
  heads: 6
  frames: null
  channels: null
  second: 16000
  # Whisper hears 30 seconds at once, and 5 of those are the leeway to find a pause in.
  pieces: maximum(1, ceil(($frames - 5 * $second) / (25 * $second)))
weights: {file: $model/model.safetensors, strict: true}
steps: {count: $new_tokens, until: finished}

tensors:
  # It is constant, so the front end and the encoder run once for each piece, in the prepare stage.
  # speech.wav was synthesised by Piper 1.8 with the voice en_US-ljspeech-medium (rhasspy/piper-voices), which
  # is trained on the LJ Speech dataset (Keith Ito and Linda Johnson, public domain).
  audio: {shape: [$frames, $channels], constant: true, data: {file: speech.wav, rate: $second}}
  # Start, the language, transcribe, no timestamps.
  tokens: {dtype: i64, data: {values: [[50258, $language, 50359, 50363]]}, next: token}
  position: {shape: [], dtype: i64, memory: auxiliary, next: next_position}
  token: {record: true, show: {text: $model/tokenizer.json}}

blocks:
  cut_at_pauses:
    description: Pieces of about equal length, each filled up to 30 seconds with silence.
    inputs: [samples]
    params: {spacing: ($frames - 5 * $second) // $pieces, pause: $second // 4}
    operators:
      - sound = pad(samples, pads=[[0, 30 * $second]])
      # Each cut is in the middle of the quietest quarter of a second within its leeway.
      - earliest = arange(start=1, stop=$pieces, dtype=i64) * $spacing
      - leeway = sound[earliest[:, None] + arange(stop=5 * $second)]
      - loudness = avg_pool1d(leeway[..., None] ** 2, kernel=$pause, stride=160)[..., 0]
      - cuts = earliest + argmin(loudness, axis=1) * 160 + $pause // 2
      - places = pad(cuts, pads=[[1, 0]])[:, None] + arange(stop=30 * $second)
      - y = where(places < pad(cuts, pads=[[0, 1]], value=$frames)[:, None], sound[places], 0)
    output: y
  log_mel:
    description: The power in 80 bands of pitch, for windows of 25 ms that are 10 ms apart.
    inputs: [samples]
    operators:
      - turn = cast(arange(stop=201)[:, None] * arange(stop=400) % 400, to=f32) * (6.283185307 / 400)
      - hann = (1 - cos(turn[1])) / 2
      - padded = pad(samples, pads=[[0, 0], [200, 199]], mode=reflect)[..., None]
      - real = conv1d(padded, (hann * cos(turn))[..., None], stride=160)
      - imaginary = conv1d(padded, (hann * sin(turn))[..., None], stride=160)
      # Triangular bands on Slaney's scale, which is linear up to 1 kHz and logarithmic above.
      - mels = arange(stop=82, dtype=f32)[:, None] * ((15 + 27 * log(8) / log(6.4)) / 81)
      - edges = where(mels < 15, mels * (200 / 3), 1000 * 6.4 ** ((mels - 15) / 27))
      - hertz = arange(stop=201, dtype=f32) * 40
      - rising = (hertz - edges[:-2]) / (edges[1:-1] - edges[:-2])
      - falling = (edges[2:] - hertz) / (edges[2:] - edges[1:-1])
      - bands = relu(minimum(rising, falling)) * 2 / (edges[2:] - edges[:-2])
      - level = log(maximum(linear(real * real + imaginary * imaginary, bands), 1e-10)) / log(10)
      - y = maximum(level, max(level, axis=[1, 2], keepdims=true) - 8) / 4 + 1
    output: y
  dense:
    inputs: [x]
    params: {at: null}
    operators: ['y = linear(x, "${at}.weight", "${at}.bias")']
    output: y
  norm:
    inputs: [x]
    params: {at: null}
    operators: ['y = layer_norm(x, "${at}.weight", "${at}.bias")']
    output: y
  to_heads:
    inputs: [x]
    operators: ['y = transpose(reshape(x, shape=[$pieces, x.shape[1], $heads, 64]), perm=[0, 2, 1, 3])']
    output: y
  attention_inputs:
    inputs: [x, source]
    params: {at: null}
    operators:
      - q = to_heads(dense(x, at="${at}.q_proj"))
      - k = to_heads(linear(source, "${at}.k_proj.weight"))
      - v = to_heads(dense(source, at="${at}.v_proj"))
    output: [q, k, v]
  attention_output:
    inputs: [x]
    params: {at: null}
    operators: ['y = dense(reshape(transpose(x, perm=[0, 2, 1, 3]), shape=[$pieces, x.shape[2], -1]), at="${at}.out_proj")']
    output: y
  feed_forward:
    inputs: [x]
    params: {at: null}
    operators: ['y = x + dense(gelu(dense(norm(x, at="${at}.final_layer_norm"), at="${at}.fc1")), at="${at}.fc2")']
    output: y
  encoder_layer:
    inputs: [x]
    params: {at: model.encoder.layers.$index}
    operators:
      - a = norm(x, at="${at}.self_attn_layer_norm")
      - q, k, v = attention_inputs(a, a, at="${at}.self_attn")
      - y = feed_forward(x + attention_output(attention(q, k, v), at="${at}.self_attn"), at=$at)
    output: y
  decoder_layer:
    inputs: [x]
    params: {at: model.decoder.layers.$index}
    tensors:
      keys: {shape: [$pieces, $heads, 448, 64], memory: auxiliary, next: new_keys}
      values: {shape: [$pieces, $heads, 448, 64], memory: auxiliary, next: new_values}
    operators:
      - a = norm(x, at="${at}.self_attn_layer_norm")
      - q, k, v = attention_inputs(a, a, at="${at}.self_attn")
      - new_keys = update(keys, k, position, axis=2)
      - new_values = update(values, v, position, axis=2)
      - h = x + attention_output(attention(q, new_keys, new_values, offset=position, causal=true), at="${at}.self_attn")
      - b = norm(h, at="${at}.encoder_attn_layer_norm")
      - asked, heard_keys, heard_values = attention_inputs(b, heard, at="${at}.encoder_attn")
      - y = feed_forward(h + attention_output(attention(asked, heard_keys, heard_values), at="${at}.encoder_attn"), at=$at)
    output: y

operators:
  - sounds = cut_at_pauses(mean(audio, axis=1))
  - spectrogram = log_mel(sounds)
  - fine = gelu(conv1d(spectrogram, "model.encoder.conv1.weight", "model.encoder.conv1.bias", padding=1, weight_layout=oiw))
  - coarse = gelu(conv1d(fine, "model.encoder.conv2.weight", "model.encoder.conv2.bias", padding=1, stride=2, weight_layout=oiw))
  - encoded = encoder_layer(coarse + "model.encoder.embed_positions.weight", repeat=$layers)
  - heard = norm(encoded, at="model.encoder.layer_norm")

  - table = "model.decoder.embed_tokens.weight"
  - places = gather("model.decoder.embed_positions.weight", position + arange(stop=tokens.shape[1]))
  # Each step decodes one token of every piece.
  - hidden = decoder_layer(table[broadcast(tokens, shape=[$pieces, tokens.shape[1]])] + places, repeat=$layers)
  - next_position = position + tokens.shape[1]
  # After the end of text come only the tokens of languages, tasks and times.
  - logits = linear(norm(hidden[:, -1], at="model.decoder.layer_norm"), table[:50258])
  # A piece that has ended repeats the end of text, until all have ended.
  - token = where(tokens[:, -1:] == 50257, 50257, argmax(logits, axis=-1, keepdims=true))
  - finished = all(token == 50257)
