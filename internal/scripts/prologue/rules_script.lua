-- Initializes a run of a script under key rules, like namespace.lua. Every run allocates the closures, upvalues
-- and tables created here, so the rules are inlined, and the matcher is created only for a key that lacks the
-- stable prefix (stem) of the first key.
local count = #keys
keys[count] = nil
home = keys[1]

local stored_stem, stem_prefix, given, stem, tag
$MATCH_PREFIX
if given ~= tag then stem = nil end

local find, sub = string.find, string.sub
for i = 1, count - 1 do
  forwarded = forwarded * 2
  if forwarded >= 1 then
    forwarded = forwarded - 1
  else
    local stored, name = keys[i]
    if stem and find(stored, stored_stem, 1, true) == 1 then
      name = sub(stored, #stem_prefix + 1)
    else
      if not find_rule then $MATCHER end
      name = select(3, find_rule(stored, true)) or stored
    end
    keys[i] = name
    known[name] = stored
  end
end

names = setmetatable(known, {__index = function(known, key)
  if type(key) ~= 'string' then $NON_STRING_KEY end
  local stored = key
  if stem and string.find(key, stem, 1, true) == 1 then
    stored = stem_prefix .. key
  else
    if not find_rule then $MATCHER end
    local match_rule, rules = find_rule, $RULES
    $RULE_FALLBACK
  end
  known[key] = stored
  return stored
end})
