-- Sets stored for a key that lacks the stable prefix (stem) of the first key, or raises an error for an invalid
-- key.
local problem, tag, rule = nil, match_rule(key, true)
if tag then
  problem = "is the name under which key rule '%s' stores another key"
else
  tag, rule = match_rule(key)
  if tag and not string.find(tag, '^[^{}]+$') then
    problem = "gives key rule '%s' a hash tag that is empty or holds a brace"
  elseif tag then
    stored = '{' .. tag .. '}' .. key
  end
end
if problem then
  $RAISE_ERROR
  local text = string.match(rules, '^' .. string.rep('[^\n]*\n', rule - 1) .. '[^\t]*\t([^\t]*)')
  refuse('ERR key "' .. string.gsub(string.sub(key, 1, 100), '%c', ' ') .. '" ' .. string.format(problem, text))
end
