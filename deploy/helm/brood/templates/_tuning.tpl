{{/* The flags that a tuning run's coordinator and workers must share. */}}
{{- define "brood.rewardFlags" -}}
{{- range .Values.run }}
{{- if regexMatch "^--(reward|python)(=|$)" (toString .) }}
{{- fail "the workers need the reward too; move --reward and --python from run to tune.rewards and tune.python" }}
{{- end }}
{{- end }}
{{- range .Values.tune.rewards }}
{{- if and (hasPrefix "/data/" .) (not $.Values.corpus.shared) }}
{{- fail (print "the workers cannot see the reward " . "; set corpus.shared, or put it in the image") }}
{{- end }}
- {{ include "brood.word" (print "--reward=" .) }}
{{- end }}
{{- with .Values.tune.python }}
- {{ include "brood.word" (print "--python=" .) }}
{{- end }}
{{- end -}}

{{/* Not empty if one of the workers' pods ends by exporting the model. */}}
{{- define "brood.exports" -}}
{{ if and .Values.tune.rewards .Values.tune.export }}true{{ end }}
{{- end -}}

{{/* The run folder, which the last --out names. */}}
{{- define "brood.out" -}}
{{- $out := "/runs/run" }}
{{- $previous := "" }}
{{- range .Values.run }}
{{- $word := kindIs "string" . | ternary . (toJson .) }}
{{- if eq $previous "--out" }}{{ $out = $word }}{{ end }}
{{- if hasPrefix "--out=" $word }}{{ $out = trimPrefix "--out=" $word }}{{ end }}
{{- $previous = $word }}
{{- end }}
{{- $out }}
{{- end -}}
